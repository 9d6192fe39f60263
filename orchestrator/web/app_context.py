"""The objects shared by all request handlers, and their FastAPI dependencies."""

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Request

from opticdisc.orchestrator.intake.upload import UploadIntake
from opticdisc.orchestrator.screening.history import PatientHistory, load_patient_history
from opticdisc.orchestrator.statistics.cache import BackgroundCache
from opticdisc.orchestrator.statistics.programme import compute_statistics
from opticdisc.orchestrator.web.background_refresher import BackgroundRefresher
from opticdisc.orchestrator.web.review_locks import ReviewLocks
from opticdisc.orchestrator.web.session_manager import CurrentUser
from opticdisc.shared.broker.steps import Step
from opticdisc.shared.decision.policy import Policy
from opticdisc.shared.settings import Settings
from opticdisc.shared.store import policies
from opticdisc.shared.store.database import Connection, Store

# Called after every change to the store, with the steps that became ready, if any.
type Dispatch = Callable[[list[Step]], object]

NOT_FOUND_MESSAGE = "There is nothing with that id. See the worklist."


class AppContext:
    def __init__(self, store: Store, settings: Settings, dispatch: Dispatch) -> None:
        self.store, self.settings, self.dispatch = store, settings, dispatch
        self.intake = UploadIntake(store, settings)
        self.get_policy = cache(partial(policies.get_policy, store))
        self.review_locks = ReviewLocks()
        self.summaries = BackgroundRefresher(store)
        self.statistics = BackgroundCache(partial(compute_statistics, store))

    def get_current_policy(self, connection: Connection) -> Policy:
        return self.get_policy(policies.get_active_policy_id(connection))

    def load_policy(self) -> Policy:
        with self.store.read() as connection:
            return self.get_current_policy(connection)

    def load_patient_history(self, patient_id: str) -> PatientHistory:
        return load_patient_history(self.store, self.load_policy(), patient_id)


async def _get_app_context(request: Request) -> AppContext:
    return request.app.state.context


async def _get_current_user(request: Request) -> CurrentUser:
    return request.state.user


async def _require_named_user(request: Request) -> CurrentUser:
    if not request.state.user.person:
        raise HTTPException(428, "Give your name first. Every decision is signed with it.")
    return request.state.user


AppContextDep = Annotated[AppContext, Depends(_get_app_context)]
CurrentUserDep = Annotated[CurrentUser, Depends(_get_current_user)]
NamedUserDep = Annotated[CurrentUser, Depends(_require_named_user)]
Id = Annotated[int, Path(ge=1, lt=2**63)]

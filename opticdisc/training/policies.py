"""Fitting the two shipped policies for a set of models."""

from opticdisc.evaluation.samples import EvaluationSamples
from opticdisc.shared.decision.policy import Policy, load_policy
from opticdisc.shared.errors import OpticDiscError
from opticdisc.training.flag_limits import fit_flag_limits
from opticdisc.training.thresholds import fit_bands, fit_best_cascade, fit_paper_cascade
from opticdisc.training.uncertainty import fit_uncertainty_model, transfer_error_models


def fit_policies(
    final_samples: EvaluationSamples,
    fold_samples: EvaluationSamples | None,
    normal_samples: EvaluationSamples,
) -> dict[str, Policy]:
    """`fold_samples` come from networks that were not trained on the sample's set.

    If it is None, `final_samples` must be held out from every model. `normal_samples` are eyes
    without glaucoma, for the flag limits.
    """
    held_out = (final_samples if fold_samples is None else fold_samples).gradable
    if not held_out.clean.has_reference_disc.any():
        raise OpticDiscError("No photograph set aside for the policies is gradable; add more.")
    bands = fit_bands(final_samples.clean)
    policies = {}
    for name, fit_cascade in (("paper", fit_paper_cascade), ("default", fit_best_cascade)):
        policy = load_policy(name).model_copy(update={"bands": bands})
        # The order is fitted on the final models, which were all trained on the same sets.
        policy = fit_cascade(policy, final_samples.gradable)
        policy = fit_uncertainty_model(
            policy, held_out, has_unseen_graders=fold_samples is not None
        )
        if fold_samples is not None:
            policy = transfer_error_models(policy, fold_samples, final_samples)
        policies[name] = fit_flag_limits(policy, normal_samples)
    return policies

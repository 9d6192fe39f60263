// The review lock: it keeps this photograph from being assigned to other graders, and reports their changes.
import { callApi, userName } from "./api.js";
import { $, sleep } from "./common.js";

const RENEW_INTERVAL_MS = 5000;
const PENDING_POLL_MS = 400;
// The lock is not renewed after this long without input.
const IDLE_TIMEOUT_MS = 10 * 60_000;

function describeConflict({ decision_id, decided_by, also_open_by }, stored) {
  if (decision_id === stored.decisionId) return also_open_by && `${also_open_by} has this open too.`;
  if (!decided_by) return "It has been measured or fused again since you opened it.";
  if (decided_by === userName) return "A decision in your name has been saved since you opened it.";
  return `${decided_by} has decided on it since you opened it.`;
}

export async function maintainReviewLock(stored) {
  if (document.body.dataset.role === "viewer") return;
  const tabId = crypto.getRandomValues(new Uint32Array(2)).join("");
  const getApiPath = (action) => `page/photographs/${stored.id}/${action}?tab=${tabId}`;
  let lastActivityMs = Date.now();
  for (const eventType of ["pointermove", "keydown"]) addEventListener(eventType, () => (lastActivityMs = Date.now()));
  addEventListener("pagehide", () => navigator.sendBeacon(`/api/${getApiPath("release")}`));

  for (; ; await sleep(stored.pending ? PENDING_POLL_MS : RENEW_INTERVAL_MS)) {
    if (Date.now() - lastActivityMs > IDLE_TIMEOUT_MS) continue;
    try {
      const state = await callApi(getApiPath("hold"), {});
      if (stored.pending && state.decision_id) return location.reload();
      $("#meanwhile").textContent = describeConflict(state, stored);
    } catch (error) {
      if (error.status === 404) return ($("#meanwhile").textContent = "It is no longer in the store.");
      await sleep(RENEW_INTERVAL_MS / 2);
    }
  }
}

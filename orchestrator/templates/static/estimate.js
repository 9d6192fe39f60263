// The panel with the CDR, its interval and its flag: the stored values, or a preview of unsaved changes.
import { $, formatRatio, toSentenceCase } from "./common.js";

const storedPanel = $("#reading")?.cloneNode(true);
const formatInterval = ({ cdr, cdr_low, cdr_high }) =>
  cdr === null ? "–" : `${formatRatio(cdr_low)}–${formatRatio(cdr_high)}`;

export const EMPTY_ESTIMATE = { cdr: null, cdr_low: null, cdr_high: null, cup: null, flag: "not_assessed" };

function listNotes({ refusal, warning, other_eye_flag }) {
  const otherEyeNote = other_eye_flag && `The other eye becomes “${toSentenceCase(other_eye_flag)}”.`;
  // The page of a sampled photograph shows neither the flag nor the other eye.
  return [refusal, warning, $("#flag") && otherEyeNote];
}

// `acceptedEstimate` is what accepting would store. Its interval may be narrower and its flag may differ.
export function showStoredEstimate(acceptedEstimate) {
  if (!storedPanel) return;
  $("#reading").replaceWith(storedPanel.cloneNode(true));
  if (!acceptedEstimate) return;
  const { flag } = acceptedEstimate;
  const isFlagChanged = flag && !$("#flag .flag").classList.contains(flag);
  const flagNote =
    isFlagChanged &&
    `Accepting makes it “${toSentenceCase(flag)}”, with the interval ${formatInterval(acceptedEstimate)}.`;
  $("#consequence").textContent = [flagNote, ...listNotes(acceptedEstimate)].filter(Boolean).join(" ");
}

export function showUnsavedEstimate(estimate) {
  const { cdr, cdr_low, cdr_high, flag, flag_reason } = estimate;
  $("#cdr").textContent = formatRatio(cdr);
  $("#unsaved").hidden = false;
  $("#consequence").textContent = listNotes(estimate).filter(Boolean).join(" ");
  if (!$("#flag")) return;
  $("#interval").textContent = formatInterval(estimate);
  $("#span").setAttribute("x", `${100 * cdr_low}%`);
  $("#span").setAttribute("width", `${100 * (cdr_high - cdr_low)}%`);
  $("#mark").setAttribute("cx", `${100 * cdr}%`);
  $("#mark").setAttribute("r", cdr === null ? 0 : 6);
  Object.assign($("#flag .flag"), { className: `flag ${flag}`, textContent: toSentenceCase(flag) });
  $("#flag small").textContent = flag_reason ?? "";
}

// The grading page: keyboard shortcuts, the live CDR preview, and submitting a decision.
import { callApi } from "./api.js";
import { $, $$, onKey, formatRatio, sleep, toSentenceCase, showErrorToast, showToastOnNextPage } from "./common.js";
import { Draft } from "./draft.js";
import { Editor, getSvgPoint } from "./editor.js";
import { maintainReviewLock } from "./review_lock.js";
import { createCircle, fitsInCropBox } from "./contours.js";
import { EMPTY_ESTIMATE, showStoredEstimate, showUnsavedEstimate } from "./estimate.js";
import { loadImages, saveDecision, showSaveStatus } from "./saving.js";

const stored = JSON.parse($("#case").textContent);
const apiPath = `photographs/${stored.id}`;
const baseRequest = { decision_id: stored.decisionId, restore: stored.restore };
const bodyClasses = document.body.classList;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const SLOW_WARNING_MS = 30_000;
const PREVIEW_RETRY_DELAY_MS = 1000;

const needsNewContours = stored.sampled && stored.square && !stored.disc;
if (needsNewContours) Object.assign(stored, createInitialContours());
const editor = stored.square && new Editor($("#enlarged"), stored, onEditorChange);
const draft = new Draft(stored);
const viewToggles = { o: true, g: false, ...JSON.parse(sessionStorage.view ?? "{}"), h: false };
let crosshair = null;
let isPreviewing = false;
let draftedChanges = editor?.changes;
// The latest CDR estimate of the displayed contours, and the last warning shown to the grader.
let estimate = stored.onAccepting;
let shownWarning = "";

const getMethodRow = (method) => $(`.method[data-method="${method}"]`);
const getCandidateLayer = (method) => $(`.candidate[data-method="${method}"]`);
const getMethodCheckbox = (method) => $("input", getMethodRow(method));
const candidateMethods = editor ? Object.keys(stored.candidates) : [];
const methods = $$(".method").map((node) => node.dataset.method);

// The crop box is twice as wide as the predicted disc. To avoid biasing the grader in one direction,
// the initial circle is clearly too large for an odd photograph id and clearly too small for an even one.
function createInitialContours() {
  const [left, top, side] = stored.square;
  const centre = [left + side / 2, top + side / 2];
  return { disc: createCircle(centre, side * (stored.id % 2 ? 0.32 : 0.18)), cup: createCircle(centre, side / 10) };
}

// A sampled photograph sends both contours, because its initial contours exist only on the client.
function getRequestChanges() {
  const { disc, cup } = stored;
  return stored.sampled ? { disc, cup, ...editor.changes, sampled: true } : editor.changes;
}

// An edited cup is valid only with its disc, which a later decision may replace, so the draft includes it.
function addDiscForCup(changes) {
  if (!changes.cup || changes.disc || changes.method || stored.sampled) return changes;
  return candidateMethods.includes(stored.method)
    ? { ...changes, method: stored.method }
    : { ...changes, disc: stored.disc };
}

function getPrimaryLabel() {
  if (stored.restore) return stored.ungradable ? "Restore" : "Restore and accept";
  if (bodyClasses.contains("pointing")) return "Measure here";
  if (editor?.isChanged || needsNewContours) return "Save";
  return stored.ungradable ? "Confirm ungradable" : "Accept";
}

function getHintText() {
  if (stored.pending) return "It is being measured. N goes on meanwhile.";
  if (bodyClasses.contains("pointing")) return "Click the centre of the disc to measure it there. Esc cancels.";
  if (!editor && stored.editable) return "No disc was found. If you see one, press P and click it.";
  return editor?.selectedKind ? "A handle stretches, the line bends, the inside moves. Z undoes, Shift Z redoes." : "";
}

function renderControls() {
  const isLocating = bodyClasses.contains("pointing");
  const pressed = {
    ...viewToggles,
    p: isLocating,
    d: editor?.selectedKind === "disc",
    c: editor?.selectedKind === "cup",
  };
  for (const button of $$("[aria-pressed]")) button.ariaPressed = pressed[button.dataset.key];
  bodyClasses.toggle("wide-view", isLocating || !editor);
  bodyClasses.toggle("bare", viewToggles.h);
  bodyClasses.toggle("editing", Boolean(editor?.selectedKind));
  bodyClasses.toggle("red-free", viewToggles.g && Boolean(editor));
  for (const method of candidateMethods) {
    const isActive = method === editor.method;
    getCandidateLayer(method).classList.toggle("off", !getMethodCheckbox(method).checked);
    for (const node of [getCandidateLayer(method), getMethodRow(method)]) node.classList.toggle("in-use", isActive);
    $("button span", getMethodRow(method)).textContent = isActive ? "In use" : "Take";
  }
  $("#hint").textContent = getHintText();
  if (!stored.gradable) return;
  $("#primary span").textContent = getPrimaryLabel();
  $("#primary kbd").textContent = isLocating ? "Enter" : "A";
}

function fetchPreview(changes) {
  return callApi(`${apiPath}/preview`, { ...baseRequest, ...changes }).catch((error) => {
    return { ...EMPTY_ESTIMATE, refusal: error.message, isTransientError: !error.status || error.status >= 500 };
  });
}

// At most one preview request is in flight, always for the latest contours.
async function onEditorChange() {
  renderControls();
  if (editor.changes === draftedChanges) return;
  draftedChanges = editor.changes;
  draft.saveChanges(addDiscForCup(draftedChanges));
  showSaveStatus("");
  if (isPreviewing) return;
  isPreviewing = true;
  for (let requested; editor.isChanged && requested !== editor.changes;) {
    requested = editor.changes;
    $("#reading").ariaBusy = true;
    showUnsavedEstimate((estimate = await fetchPreview(getRequestChanges())));
    if (requested === editor.changes) editor.setClippedCup(estimate.cup);
    if (estimate.isTransientError) {
      $("#reading").removeAttribute("aria-busy");
      await sleep(PREVIEW_RETRY_DELAY_MS);
      requested = null;
    }
  }
  if (!editor.isChanged) showStoredEstimate((estimate = stored.onAccepting));
  $("#reading").removeAttribute("aria-busy");
  isPreviewing = false;
}

async function submitDecision(body) {
  const result = await saveDecision(`${apiPath}/decision`, { ...baseRequest, ...body }, draft);
  if (!result) return;
  if (body.disc || body.cup || body.method) draft.clearLocalCopy();
  const { status, cdr, flag } = result;
  const cdrText = cdr === null ? "no cup" : `CDR ${formatRatio(cdr)}`;
  const flaggedText = stored.sampled ? cdrText : `${cdrText}, ${toSentenceCase(flag).toLowerCase()}`;
  const summary = status === "ungradable" ? status : flaggedText;
  showToastOnNextPage(stored.restore ? `Restored: ${summary}.` : `Saved the last one: ${summary}. B goes back to it.`);
  if (stored.restore) location.replace($("#to-current").href);
  else location.assign($("#next").href);
}

async function submitDiscLocation([x_px, y_px]) {
  const body = { decision_id: stored.decisionId, x_px, y_px };
  if (await saveDecision(`${apiPath}/disc`, body, draft)) location.reload();
}

function submitCrosshair() {
  if (crosshair) submitDiscLocation(crosshair);
  else showSaveStatus("Click the disc, or move the crosshair to it with the arrows.");
}

// A navigation while the server is down would replace this page with the browser's error page.
function navigateIfConnected(navigate) {
  callApi("page/name").then(navigate, (error) => error.status && showErrorToast(error));
}

function acceptDecision() {
  if (!stored.gradable) return;
  if (editor?.isChanged && estimate?.isTransientError) {
    return showSaveStatus("Not saved. Press A again once the CDR is shown.", { warning: true });
  }
  const uneditedKind = needsNewContours && ["disc", "cup"].find((kind) => !editor.changes[kind]);
  if (uneditedKind) {
    editor.selectContour(uneditedKind);
    return showSaveStatus(`Not saved. Fit the ${uneditedKind} first.`, { warning: true });
  }
  if (estimate?.warning && estimate.warning !== shownWarning) {
    shownWarning = estimate.warning;
    return showSaveStatus(`Not saved yet. ${shownWarning} If it is right, press A again.`, { warning: true });
  }
  if (editor?.isChanged) submitDecision(getRequestChanges());
  else submitDecision(stored.ungradable ? { status: "ungradable" } : {});
}

// Saves immediately only if the contour of `method` is visible and gives the same flags as accepting.
// Otherwise it is loaded into the editor, and saving requires a second key press.
async function chooseMethod(method) {
  if (!candidateMethods.includes(method)) return;
  const isVisible = getMethodCheckbox(method).checked && !viewToggles.h && !bodyClasses.contains("pointing");
  if (isVisible && !editor.selectedKind && !editor.changes.cup && !editor.changes.disc) {
    const [current, proposed] = [estimate, await fetchPreview({ method })];
    const hasSameFlags = ["flag", "other_eye_flag"].every((name) => proposed[name] === current?.[name]);
    if (hasSameFlags && !proposed.refusal && !proposed.warning) return submitDecision({ method });
  }
  getMethodCheckbox(method).checked = true;
  exitLocateMode();
  editor.useMethod(method);
  showSaveStatus(`${method.toUpperCase()}'s disc is in place. Check the flag, and press A to save.`);
}

function exitLocateMode() {
  viewToggles.h = false;
  crosshair = null;
  $("#crosshair")?.removeAttribute("d");
  bodyClasses.remove("pointing");
}

function toggleSelection(kind) {
  exitLocateMode();
  editor?.selectContour(editor.selectedKind === kind ? null : kind);
}

function restoreDraft() {
  const { disc, cup, method } = draft.initialChanges;
  if (!editor || !stored.editable || !(disc || cup || method)) return;
  const isInView = [disc, cup].every((contour) => !contour || fitsInCropBox(contour, stored.square));
  if (!isInView) {
    return showSaveStatus(
      "Your unsaved drawing lies outside this view. Restore the earlier one in the history to see it.",
    );
  }
  editor.restoreChanges(draft.initialChanges);
  showSaveStatus("Your unsaved drawing is back. A saves it, and Esc discards it.");
}

function moveCrosshair([x, y], isFineStep) {
  const { width, height } = $("#whole").viewBox.baseVal;
  const step = width / (isFineStep ? 200 : 50);
  const [fromX, fromY] = crosshair ?? [width / 2, height / 2];
  const clamp = (value, size) => Math.min(Math.max(value, 0), size - 1);
  crosshair = [clamp(fromX + x * step, width), clamp(fromY + y * step, height)];
  $("#crosshair").setAttribute("d", `M${crosshair[0]} 0V${height}M0 ${crosshair[1]}H${width}`);
  renderControls();
}

function toggleView(key) {
  viewToggles[key] = !viewToggles[key];
  sessionStorage.view = JSON.stringify(viewToggles);
  if (key === "o") for (const method of candidateMethods) getMethodCheckbox(method).checked = viewToggles.o;
}

const EDIT_ACTIONS = {
  u: () => submitDecision({ status: "ungradable" }),
  d: () => toggleSelection("disc"),
  c: () => toggleSelection("cup"),
  p: () => (bodyClasses.contains("pointing") ? exitLocateMode() : bodyClasses.add("pointing")),
  z: () => editor?.undo(),
  "shift+z": () => editor?.redo(),
  escape: () => (bodyClasses.contains("pointing") ? exitLocateMode() : editor?.reset()),
  ...Object.fromEntries(methods.map((method, index) => [index + 1, () => chooseMethod(method)])),
};

const KEY_ACTIONS = {
  // The A key never submits a disc location, because graders press it habitually.
  a: () => (bodyClasses.contains("pointing") ? exitLocateMode() : acceptDecision()),
  enter: () => (bodyClasses.contains("pointing") ? submitCrosshair() : acceptDecision()),
  escape: () => $("#to-current")?.click(),
  o: () => toggleView("o"),
  h: () => toggleView("h"),
  g: () => toggleView("g"),
  n: () => $("#next").click(),
  b: () => navigateIfConnected(() => history.back()),
  e: () => $("#other-eye")?.click(),
  w: () => $("#worklist").click(),
  "?": () => $("#keys").showModal(),
  ...(stored.editable && EDIT_ACTIONS),
};

function runKeyAction(key) {
  KEY_ACTIONS[key]?.();
  renderControls();
}

onKey((event) => {
  const direction = ARROW_DIRECTIONS[event.key];
  // Uses the physical key code, because some keyboard layouts require Shift for digits.
  const digit = event.code.match(/^Digit(\d)$/)?.[1];
  const keyName = event.key.toLowerCase();
  const key = [digit, event.shiftKey && `shift+${keyName}`].find((name) => name in KEY_ACTIONS) ?? keyName;
  if (direction && bodyClasses.contains("pointing")) moveCrosshair(direction, event.shiftKey);
  else if (direction && editor?.selectedKind) editor.nudgeContour(direction, event.shiftKey);
  else if (key === digit && event.shiftKey && methods[digit - 1]) getMethodCheckbox(methods[digit - 1]).click();
  else if (!(key in KEY_ACTIONS)) return false;
  // Key auto-repeat must not accept consecutive photographs.
  else if (!event.repeat) runKeyAction(key);
  return true;
});

for (const button of $$("[data-key]")) {
  button.addEventListener("click", (event) => {
    // After a mouse click, Enter must accept the decision, not activate this button again.
    if (event.detail) button.blur();
    runKeyAction(button.dataset.key);
  });
}

for (const link of $$("a[href^='/']:not([target], [download])")) {
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigateIfConnected(() => location.assign(link.href));
  });
}

for (const method of candidateMethods) {
  getMethodCheckbox(method).checked = viewToggles.o;
  getMethodCheckbox(method).addEventListener("change", renderControls);
  getMethodRow(method).addEventListener("pointerenter", () => getCandidateLayer(method).classList.add("lit"));
  getMethodRow(method).addEventListener("pointerleave", () => getCandidateLayer(method).classList.remove("lit"));
}

$("#whole")?.addEventListener("click", (event) => {
  if (bodyClasses.contains("pointing")) submitDiscLocation(getSvgPoint(event, $("#whole")));
  else runKeyAction("p");
});
$("#enlarged")?.addEventListener("click", () => bodyClasses.contains("pointing") && runKeyAction("p"));

showStoredEstimate(estimate);
restoreDraft();
if (needsNewContours && stored.editable) editor.selectContour("disc");
renderControls();
loadImages();
maintainReviewLock(stored);
if (stored.pending) {
  const message = "This is taking long. `opticdisc status` shows whether the workers are running.";
  setTimeout(() => showSaveStatus(message, { warning: true }), SLOW_WARNING_MS);
}

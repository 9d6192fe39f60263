// The patient page's merge form, merge history and likely merges.
import { callApi } from "./api.js";
import { $, createElement, showErrorToast, showToastOnNextPage } from "./common.js";

const { patientId } = $("#merges").dataset;
const getPatientUrl = (id) => `/patient?${new URLSearchParams({ patient_id: id })}`;
const formatTime = (epochS) => new Date(epochS * 1000).toLocaleString("sv", { dateStyle: "short", timeStyle: "short" });
const isolateText = (text) => createElement("bdi", {}, text);
const createButton = (label, action) =>
  createElement("button", { onclick: () => action().catch(showErrorToast) }, label);

function askConfirmation(question) {
  const dialog = $("#confirm-merge");
  $("#merge-question").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "confirm")));
}

async function mergePatients(oldId, newId) {
  const body = { old_id: oldId, new_id: newId };
  if (!(await askConfirmation(await callApi("page/merges/question", body)))) return;
  const survivingId = await callApi("page/merges", body);
  showToastOnNextPage("Merged the two patients.");
  location.assign(getPatientUrl(survivingId));
}

async function undoMerge({ old_id, new_id }) {
  if (!(await askConfirmation(`Separate ${old_id} from ${new_id}?`))) return;
  await callApi("page/merges/undo", { old_id, new_id });
  showToastOnNextPage("Separated the two patients.");
  location.reload();
}

function renderLikelyMerge({ first_id, second_id, reason }) {
  const otherId = first_id === patientId ? second_id : first_id;
  const link = createElement("a", { href: getPatientUrl(otherId) }, isolateText(otherId));
  const button = createButton("Merge into this patient…", () => mergePatients(otherId, patientId));
  return createElement("li", {}, link, ` has ${reason}. `, button);
}

function renderMerge(merge) {
  const item = createElement("li", {}, `${formatTime(merge.created_at)}: `, isolateText(merge.author), " merged ");
  item.append(isolateText(merge.old_id), " into ", isolateText(merge.new_id), ". ");
  if (merge.undone_at) item.append(isolateText(merge.undone_by), ` undid it on ${formatTime(merge.undone_at)}.`);
  else item.append(createButton("Undo…", () => undoMerge(merge)));
  return item;
}

$("#merge-form").addEventListener("submit", (event) => {
  event.preventDefault();
  mergePatients(patientId, event.target.elements.new_id.value).catch(showErrorToast);
});

callApi(`page/merges?${new URLSearchParams({ patient_id: patientId })}`).then(({ history, likely }) => {
  $("#likely-merges").append(...likely.map(renderLikelyMerge));
  $("#merge-history").append(...history.map(renderMerge));
}, showErrorToast);

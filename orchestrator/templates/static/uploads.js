// Uploads by drag and drop or file picker on any page, and the panel that lists their statuses.
// The server stores the list. Only unsent uploads are kept on the client, in sessionStorage.
import { callApi } from "./api.js";
import { $, createElement, formatRatio, toSentenceCase, showErrorToast } from "./common.js";

const panel = $("#uploads");
const metadataForm = $("#whose-uploads");
const limitMb = Number(panel.dataset.limitMb);
const REFRESH_INTERVAL_MS = 1000;
const STATUSES = ["failed", "skipped", "pending", "ungradable", "review", "measured"];
const INTERRUPTED_MESSAGE = "the page was left before it was sent";

// Each has a `name`, metadata in `facts`, an error message in `fault` unless queued, and a `file` until navigation.
const unsentUploads = JSON.parse(sessionStorage.unsent ?? "[]").map((upload) => ({
  ...upload,
  fault: upload.fault ?? INTERRUPTED_MESSAGE,
}));
let serverState = { totals: {}, without_patient: 0, files: [] };
let renderedState = "";
let uploadQueue = Promise.resolve();
let refreshTimer;
// The failed upload for which the file picker is selecting a replacement.
let uploadToReplace = null;

const createButton = (text, onclick) => createElement("button", { textContent: text, onclick });
const createTag = (status, text = toSentenceCase(status)) =>
  createElement("span", { className: `tag ${status}` }, text);
const createNote = (text, className = "") => createElement("small", { className }, text);

function createUnsentRow(upload) {
  if (!upload.fault) return createElement("li", {}, upload.name, createTag("pending", "Sending"));
  const retry = () => (upload.file ? sendUpload(upload) : openFilePicker(upload));
  const actions = [createButton("Retry", retry), createButton("Dismiss", () => removeUpload(upload))];
  const state = createElement("span", {}, createTag("failed", "Not sent"), " ", createNote(upload.fault));
  const buttons = createElement("p", { className: "buttons" }, ...actions);
  return createElement("li", { className: "failed" }, upload.name, state, buttons);
}

function createStoredRow({ file_id, duplicate_of, result }) {
  const { photograph_id, file, status, cdr, reason, patient_id, eye, date } = result;
  const link = createElement("a", photograph_id ? { href: `/photographs/${photograph_id}` } : {}, file);
  const details = [cdr !== null && `CDR ${formatRatio(cdr)}`, patient_id, eye, date, reason];
  const row = createElement("li", { className: status }, link);
  row.append(createElement("span", {}, createTag(status), " ", createNote(details.filter(Boolean).join(" · "))));
  if (duplicate_of) row.append(createNote(`A duplicate of ${duplicate_of}`));
  if (status === "failed") {
    const createHandler = (action) => () =>
      callApi(`files/${file_id}/${action}`, {}).then(refreshUploads, showErrorToast);
    const metadata = { patient_id, eye, date: date ?? "" };
    const actions = [
      photograph_id && createButton("Retry", createHandler("retry")),
      createButton("Send another copy", () => openFilePicker({ name: file, facts: metadata })),
      createButton("Dismiss", createHandler("dismiss")),
    ];
    row.append(createElement("p", { className: "buttons" }, ...actions));
  } else if (photograph_id && !patient_id && status !== "skipped") {
    row.append(createNote("No patient. Open it to say whose it is.", "warning"));
  }
  return row;
}

function renderUploads() {
  sessionStorage.unsent = JSON.stringify(unsentUploads.map(({ file, ...serializable }) => serializable));
  const state = JSON.stringify([sessionStorage.unsent, serverState]);
  if (state === renderedState) return;
  renderedState = state;
  const failed = unsentUploads.filter((upload) => upload.fault);
  const queued = unsentUploads.filter((upload) => !upload.fault);
  const counts = [
    [failed.length, "not sent"],
    [queued.length, "sending"],
    ...STATUSES.map((status) => [serverState.totals[status] ?? 0, status === "review" ? "to review" : status]),
  ].filter(([count]) => count);
  const total = counts.reduce((sum, [count]) => sum + count, 0);
  const listedCount = unsentUploads.length + serverState.files.length;
  $("#upload-totals").textContent = [
    total && `${total} ${total === 1 ? "file" : "files"}: ${counts.map((pair) => pair.join(" ")).join(", ")}.`,
    serverState.without_patient && `${serverState.without_patient} with no patient.`,
    listedCount < total && `The first ${serverState.files.length} are listed.`,
  ]
    .filter(Boolean)
    .join(" ");
  const failureCount = failed.length + (serverState.totals.failed ?? 0);
  Object.assign($("#show-uploads small"), {
    textContent: failureCount ? `${failureCount} failed` : total || "",
    className: failureCount ? "bad" : "",
  });
  const rows = [
    ...failed.map(createUnsentRow),
    ...serverState.files.map(createStoredRow),
    ...queued.slice(0, 3).map(createUnsentRow),
  ];
  $("ul", panel).replaceChildren(...rows);
}

async function refreshUploads() {
  clearTimeout(refreshTimer);
  refreshTimer = null;
  const response = await callApi("files").catch(() => null);
  serverState = response ?? serverState;
  renderUploads();
  if (!response || serverState.totals.pending) scheduleRefresh();
}

function scheduleRefresh() {
  refreshTimer ??= setTimeout(refreshUploads, REFRESH_INTERVAL_MS);
}

function removeUpload(upload) {
  if (unsentUploads.includes(upload)) unsentUploads.splice(unsentUploads.indexOf(upload), 1);
  renderUploads();
}

// `uploadQueue` serialises the requests.
function sendUpload(upload) {
  upload.fault = upload.file.size > limitMb * 2 ** 20 ? `it is over the limit of ${limitMb} MB` : null;
  renderUploads();
  if (upload.fault) return;
  uploadQueue = uploadQueue.then(async () => {
    const form = new FormData();
    form.append("file", upload.file, upload.name);
    for (const [name, value] of Object.entries(upload.facts)) form.append(name, value);
    try {
      const { file_id, result, duplicate_of } = await callApi("files", form);
      if (!serverState.files.some((storedFile) => storedFile.file_id === file_id)) {
        serverState.totals[result.status] = (serverState.totals[result.status] ?? 0) + 1;
        serverState.files.push({ file_id, result, duplicate_of });
      }
      removeUpload(upload);
      scheduleRefresh();
    } catch (error) {
      upload.fault = error.message;
      renderUploads();
    }
  });
}

function enqueueFile(file, name, metadata) {
  const isSameUpload = (upload) => upload.name === name && ["", metadata.patient_id].includes(upload.facts.patient_id);
  unsentUploads.filter((upload) => upload.fault && isSameUpload(upload)).forEach(removeUpload);
  unsentUploads.push({ file, name, facts: metadata });
  sendUpload(unsentUploads.at(-1));
}

// Resets the form, so that the next patient's photographs do not inherit this patient id.
function consumeMetadataForm() {
  setPanelOpen(true);
  if (!metadataForm.reportValidity()) return null;
  const metadata = Object.fromEntries(new FormData(metadataForm));
  metadataForm.reset();
  return metadata;
}

async function uploadEntry(entry, metadata) {
  const name = entry.fullPath.slice(1);
  const onReadError = () => {
    unsentUploads.push({ name, facts: metadata, fault: "it cannot be read" });
    renderUploads();
  };
  if (entry.isFile) return entry.file((file) => enqueueFile(file, name, metadata), onReadError);
  const reader = entry.createReader();
  // `readEntries` returns a directory in batches; an empty batch marks the end.
  for (let batch; (batch = await new Promise((resolve) => reader.readEntries(resolve, onReadError))).length;) {
    for (const child of batch) if (!child.name.startsWith(".")) uploadEntry(child, metadata);
  }
}

function openFilePicker(failedUpload = null) {
  uploadToReplace = failedUpload;
  Object.assign($("#files"), { multiple: !failedUpload }).click();
}

function setPanelOpen(isOpen) {
  panel.hidden = !isOpen;
  $("#show-uploads").ariaExpanded = isOpen;
  sessionStorage.uploadsAreOpen = isOpen ? "yes" : "";
}

// An image dragged from this page also has the type "Files", and must be ignored.
let isInternalDrag = false;
addEventListener("dragstart", () => (isInternalDrag = true));
addEventListener("dragend", () => (isInternalDrag = false));

addEventListener("dragover", (event) => {
  if (isInternalDrag || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("#drop-hint").hidden = false;
});
addEventListener("dragleave", (event) => event.relatedTarget || ($("#drop-hint").hidden = true));
addEventListener("drop", (event) => {
  event.preventDefault();
  $("#drop-hint").hidden = true;
  const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
  const metadata = items.length && consumeMetadataForm();
  for (const item of metadata ? items : []) {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    if (entry?.isDirectory) uploadEntry(entry, metadata);
    else enqueueFile(file, file.name, metadata);
  }
});
addEventListener("beforeunload", (event) => unsentUploads.some((upload) => !upload.fault) && event.preventDefault());

for (const input of [$("#files"), $("#folder")]) {
  input.addEventListener("change", () => {
    const metadata = uploadToReplace?.facts ?? consumeMetadataForm();
    for (const file of metadata ? input.files : []) {
      const name = uploadToReplace?.name ?? (file.webkitRelativePath || file.name);
      if (!name.includes("/.")) enqueueFile(file, name, metadata);
    }
    input.value = "";
    uploadToReplace = null;
  });
  input.addEventListener("cancel", () => (uploadToReplace = null));
}
metadataForm.addEventListener("submit", (event) => event.preventDefault());
$("#choose-files").addEventListener("click", () => openFilePicker());
$("#choose-folder").addEventListener("click", () => $("#folder").click());
$("#clear-uploads").addEventListener("click", () => callApi("files/clear", {}).then(refreshUploads, showErrorToast));
$("#show-uploads").addEventListener("click", () => (setPanelOpen(panel.hidden), refreshUploads()));
$("#hide-uploads").addEventListener("click", () => setPanelOpen(false));
$("#add-photographs")?.addEventListener("click", () => setPanelOpen(true));
addEventListener("dismissed", refreshUploads);

// On the grading page the panel would cover the measurements, so it starts closed.
panel.hidden = !sessionStorage.uploadsAreOpen || document.body.matches(".grading");
$("#show-uploads").ariaExpanded = !panel.hidden;
refreshUploads();

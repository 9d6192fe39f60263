// The form that records a referral's progress, or a grader's verdict on a patient.
import { callApi } from "./api.js";
import { $, $$, showToastOnNextPage } from "./common.js";

const HTTP_CONFLICT = 409;
const form = $("#referral-form");
const [submitButton, errorMessage] = [$("button", form), $("[role=alert]", form)];
const { patientId, revision } = form.dataset;
// The draft outlasts a reload, and a visit to one of the patient's photographs.
const draftKey = `referral ${document.body.dataset.store} ${patientId}`;

const readFields = () => Object.fromEntries(new FormData(form));
const saveDraft = (message = "") => sessionStorage.setItem(draftKey, JSON.stringify({ fields: readFields(), message }));

function showFieldsForStatus() {
  for (const element of $$("[data-statuses]", form)) {
    element.hidden = !element.dataset.statuses.split(" ").includes(form.elements.status.value);
    $("select", element)?.toggleAttribute("disabled", element.hidden);
  }
}

function restoreDraft() {
  const draft = JSON.parse(sessionStorage.getItem(draftKey));
  if (!draft) return;
  for (const [name, value] of Object.entries(draft.fields)) form.elements[name].value = value;
  errorMessage.textContent = draft.message;
  showFieldsForStatus();
  saveDraft();
}

form.addEventListener("input", () => {
  showFieldsForStatus();
  saveDraft();
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  submitButton.disabled = true;
  try {
    await callApi("referral", { ...readFields(), patient_id: patientId, revision: Number(revision) });
    sessionStorage.removeItem(draftKey);
    showToastOnNextPage("Recorded.");
  } catch (error) {
    if (error.status !== HTTP_CONFLICT) {
      errorMessage.textContent = error.message;
      submitButton.disabled = false;
      return;
    }
    saveDraft(`${error.message} This page now shows the current record, and your entry is kept here.`);
  }
  location.reload();
});

restoreDraft();
// Until now the browser would have submitted the form itself, with the note in the URL.
submitButton.disabled = false;

// The form that corrects a photograph's patient id, laterality and acquisition date.
import { callApi } from "./api.js";
import { $, showToastOnNextPage, showErrorToast } from "./common.js";

const form = $("#whose form");
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  try {
    await callApi(`photographs/${form.dataset.id}/patient`, Object.fromEntries(new FormData(form)));
    showToastOnNextPage("Saved whose photograph this is.");
    location.reload();
  } catch (error) {
    showErrorToast(error);
  }
});

// Flicker comparison on the patient page: alternating two registered visits makes a rim change visible.
import { callApi } from "./api.js";
import { $, $$, onKey, showErrorToast } from "./common.js";

const FLICKER_INTERVAL_MS = 600;
let timer = null;

const toggleVisit = () => $("main").classList.toggle("earlier");

function toggleAutoFlicker() {
  clearInterval(timer);
  timer = timer ? null : setInterval(toggleVisit, FLICKER_INTERVAL_MS);
  $("#keep-flicking").setAttribute("aria-pressed", Boolean(timer));
}

function toggleContours() {
  $("#outlines").setAttribute("aria-pressed", !$("main").classList.toggle("no-outlines"));
}

async function loadComparison(form) {
  const buildQuery = () => String(new URLSearchParams([...new FormData(form), ["patient_id", $("#progression").dataset.patientId]]));
  const [query, section] = [buildQuery(), form.closest("section")];
  // Until the response arrives, the figure shows other visits than the selected ones.
  section.ariaBusy = "true";
  const html = await callApi(`page/comparison?${query}`);
  if (query !== buildQuery()) return;
  $(".flicker", section).outerHTML = html;
  section.ariaBusy = null;
}

for (const form of $$(".comparison form")) {
  form.addEventListener("change", () => loadComparison(form).catch(showErrorToast));
}

if ($(".flicker")) {
  $("#progression").addEventListener("click", ({ target }) => target.closest("#flick, .flicker svg") && toggleVisit());
  $("#keep-flicking").addEventListener("click", toggleAutoFlicker);
  $("#outlines").addEventListener("click", toggleContours);
  onKey(({ key }) => {
    const action = { f: toggleVisit, k: toggleAutoFlicker, o: toggleContours }[key.toLowerCase()];
    action?.();
    return Boolean(action);
  });
} else {
  $("#flicker-controls")?.remove();
}

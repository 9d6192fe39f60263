// The paginated list of patients in report.html.
(() => {
  const ROWS_PER_PAGE = 15;
  const patients = JSON.parse(document.getElementById("patient-rows").textContent);
  const [filterForm, previousButton, nextButton, rangeLabel] = [
    "patient-filters",
    "patients-before",
    "patients-after",
    "patients-shown",
  ].map((id) => document.getElementById(id));
  const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const formatRatio = (value) => (value === null ? "–" : value.toFixed(2));
  let [matchingPatients, pageStart] = [patients, 0];

  function showPhotographs(patientId) {
    form.text.value = patientId;
    filter();
    form.scrollIntoView();
  }

  function createRow({ patient_id, date, action, reason, cdr_right, cdr_left }) {
    const cells = [
      createElement("button", {
        className: "link",
        textContent: patient_id,
        onclick: () => showPhotographs(patient_id),
      }),
      date ?? "undated",
      createElement("span", { className: `action ${action}`, textContent: capitalize(action).replace("_", " ") }),
      formatRatio(cdr_right),
      formatRatio(cdr_left),
      reason,
    ];
    const row = createElement("tr");
    for (const cell of cells) row.insertCell().append(cell);
    return row;
  }

  function showPatientPage(startIndex) {
    pageStart = startIndex;
    const page = matchingPatients.slice(pageStart, pageStart + ROWS_PER_PAGE);
    document.querySelector("#list tbody").replaceChildren(...page.map(createRow));
    const range = `${pageStart + 1}–${pageStart + page.length} of ${matchingPatients.length}`;
    rangeLabel.textContent = page.length ? range : "None";
    previousButton.disabled = pageStart === 0;
    nextButton.disabled = pageStart + ROWS_PER_PAGE >= matchingPatients.length;
  }

  function filterPatients() {
    const { wanted: action, sorted: sortsByCdr } = Object.fromEntries(new FormData(filterForm));
    const getMaxCdr = (patient) => Math.max(patient.cdr_right ?? -1, patient.cdr_left ?? -1);
    matchingPatients = patients.filter((patient) => !action || patient.action === action);
    if (sortsByCdr) matchingPatients.sort((a, b) => getMaxCdr(b) - getMaxCdr(a));
    showPatientPage(0);
  }

  filterForm.addEventListener("input", filterPatients);
  previousButton.addEventListener("click", () => showPatientPage(pageStart - ROWS_PER_PAGE));
  nextButton.addEventListener("click", () => showPatientPage(pageStart + ROWS_PER_PAGE));
  addEventListener("pageshow", ({ persisted }) => persisted || setTimeout(filterPatients));
  filterPatients();
})();

// The gallery of report.html. Only the current page of cards is in the DOM, whatever the file count.
const CARDS_PER_PAGE = 120;
const { fields, cards } = JSON.parse(document.getElementById("gallery").textContent);
const files = cards.map((card) => Object.fromEntries(fields.map((name, i) => [name, card[i]])));
const form = document.getElementById("filters");
const [previousButton, nextButton] = ["earlier", "later"].map((id) => document.getElementById(id));
let matchingFiles = files;
let pageStart = 0;

const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function createCard(file) {
  const fragment = document.getElementById("card").content.cloneNode(true);
  const setText = (selector, text) => (fragment.querySelector(selector).textContent = text);
  if (file.overlay) {
    const url = file.overlay.split("/").map(encodeURIComponent).join("/");
    fragment.querySelector("a").href = fragment.querySelector("img").src = url;
  } else {
    const placeholder = { className: "thumbnail blank", textContent: "No picture" };
    fragment.querySelector("img").replaceWith(Object.assign(document.createElement("div"), placeholder));
  }
  if (file.cdr !== null) {
    setText(".cdr", file.cdr.toFixed(2));
    setText(".interval", `${file.cdr_low.toFixed(2)}–${file.cdr_high.toFixed(2)}`);
    setText(".flag", capitalize(file.flag).replace("_", " "));
    fragment.querySelector(".flag").classList.add(file.flag);
  }
  if (file.doubt !== null) setText(".doubt", `doubt ${Math.round(100 * file.doubt)}%`);
  setText(".tag", capitalize(file.status));
  setText(".who bdi", file.patient_id);
  setText(".who small", [file.eye, file.date].filter(Boolean).join(" · "));
  setText(".file", file.file);
  setText(".reason", capitalize(file.reason));
  fragment.querySelector(".tag").classList.add(file.status);
  fragment.querySelector("a").title = `${file.file}\n${file.reason}`;
  return fragment;
}

function showPage(startIndex) {
  pageStart = startIndex;
  const page = matchingFiles.slice(pageStart, pageStart + CARDS_PER_PAGE);
  document.querySelector(".cards").replaceChildren(...page.map(createCard));
  const [start, end, total] = [pageStart + 1, pageStart + page.length, matchingFiles.length].map((count) =>
    count.toLocaleString("en"),
  );
  document.getElementById("shown").textContent = page.length ? `${start}–${end} of ${total}` : "None";
  previousButton.disabled = pageStart === 0;
  nextButton.disabled = pageStart + CARDS_PER_PAGE >= matchingFiles.length;
  scrollTo(0, Math.min(scrollY, document.querySelector(".cards").offsetTop - 70));
}

function filter() {
  const { text, status, order } = Object.fromEntries(new FormData(form));
  const query = text.trim().toLowerCase();
  // As on the review page, a query that equals a patient id matches only that patient.
  const matchesPatientId = (file) => query && file.patient_id === text.trim();
  const containsQuery = (file) => `${file.file}\n${file.patient_id}`.toLowerCase().includes(query);
  const textMatches = files.filter(files.some(matchesPatientId) ? matchesPatientId : containsQuery);
  matchingFiles = textMatches.filter((file) => !status || file.status === status);
  // A file without the value sorts last.
  const [sortField, sign] = Number(order) ? ["cdr", order] : ["doubt", -1];
  const getSortKey = (file) => (file[sortField] === null ? 2 : sign * file[sortField]);
  matchingFiles.sort((a, b) => getSortKey(a) - getSortKey(b));
  showPage(0);
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
previousButton.addEventListener("click", () => showPage(pageStart - CARDS_PER_PAGE));
nextButton.addEventListener("click", () => showPage(pageStart + CARDS_PER_PAGE));
// On back navigation, the browser restores form values only after the page has loaded.
addEventListener("pageshow", ({ persisted }) => persisted || setTimeout(filter));
filter();

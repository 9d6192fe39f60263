// The worklist page: keyboard navigation, infinite scrolling, and polling for changes.
import { callApi } from "./api.js";
import { $, $$, onKey, sleep, showErrorToast } from "./common.js";

const POLL_INTERVAL_MS = 3000;
const scrollObserver = new IntersectionObserver(loadNextPage, { rootMargin: "600px" });
const isAtEnd = location.hash === "#end";
let { stamp: etag } = $("main").dataset;
let hasLoadedMorePages = false;

async function fetchPage(url) {
  const response = await fetch(url).catch(() => null);
  const page = response?.ok && new DOMParser().parseFromString(await response.text(), "text/html");
  return page && $(".cards", page) ? page : null;
}

function replaceFooter(page) {
  $(".end").replaceWith($(".end", page));
  if ($("#more")) scrollObserver.observe($("#more"));
}

async function loadNextPage([{ isIntersecting, target }]) {
  if (!isIntersecting) return;
  scrollObserver.unobserve(target);
  const page = await fetchPage(target.href);
  if (!page || !target.isConnected) return;
  hasLoadedMorePages = true;
  $(".cards").append(...$$(".cards > li", page));
  replaceFooter(page);
}

async function refreshWorklist() {
  const page = await fetchPage(`/?${new URLSearchParams(location.search)}&thorough`);
  if (!page) return;
  ({ stamp: etag } = $("main", page).dataset);
  for (const selector of ["#tabs", "#matches", "#start"]) {
    if (!$(selector).isEqualNode($(selector, page))) $(selector).replaceWith($(selector, page));
  }
  // The cards are not replaced while the user has scrolled to later pages.
  $("#news").hidden = !(hasLoadedMorePages && scrollY > innerHeight);
  if (!$("#news").hidden) return;
  // An unchanged card keeps its DOM node, and so its loaded image and the focus.
  const [cards, focused] = [new Map($$(".cards > li").map((li) => [li.outerHTML, li])), document.activeElement];
  const newCards = $$(".cards > li", page).map((li) => cards.get(li.outerHTML) ?? li);
  for (const oldCard of cards.values()) if (!newCards.includes(oldCard)) oldCard.remove();
  newCards.forEach((li, index) => {
    const currentCard = $(".cards").children[index];
    if (currentCard !== li) $(".cards").insertBefore(li, currentCard ?? null);
  });
  focused.focus({ preventScroll: true });
  hasLoadedMorePages = false;
  replaceFooter(page);
  renderEndNotice();
}

function renderEndNotice() {
  const lockedCount = Number($("#matches").dataset.held);
  $("#at-end").hidden = !isAtEnd;
  $("#at-end span").textContent = lockedCount
    ? `${lockedCount} ${lockedCount === 1 ? "is" : "are"} open on another grader's screen, and stay${lockedCount === 1 ? "s" : ""} here until decided.`
    : "";
}

function moveFocus(key) {
  const cards = $$(".card[href]");
  const columnCount = getComputedStyle($(".cards")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[key];
  const focusedIndex = cards.indexOf(document.activeElement);
  if (step) cards[focusedIndex < 0 ? 0 : focusedIndex + step]?.focus();
  return Boolean(step);
}

onKey(({ key }) => {
  if (key === "Enter") $("#start:not([hidden])")?.click();
  else if (key === "/") $("[name=patient]")?.select();
  else if (key.toLowerCase() === "b" && isAtEnd) history.back();
  else return moveFocus(key);
  return true;
});

$(".cards").addEventListener("click", async ({ target }) => {
  if (!target.dataset.dismiss) return;
  await callApi(`files/${target.dataset.dismiss}/dismiss`, {}).catch(showErrorToast);
  dispatchEvent(new Event("dismissed"));
  refreshWorklist();
});
$("[name=flag]")?.addEventListener("change", ({ target }) => target.form.requestSubmit());
if ($("#more")) scrollObserver.observe($("#more"));
renderEndNotice();
// Counting by flag is slow, so the initial page has capped counts; this fetches the exact ones.
if ($("[name=flag]")?.value && $("#tabs").textContent.includes("+")) refreshWorklist();

async function pollForChanges() {
  for (;;) {
    await sleep(POLL_INTERVAL_MS);
    if (!document.hidden && etag !== (await callApi("page/stamp").catch(() => etag))) await refreshWorklist();
  }
}
pollForChanges();

// Shared utilities: DOM queries, formatting, toasts and keyboard handling.

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
export const formatRatio = (value) => (value === null ? "–" : value.toFixed(2));
export const toSentenceCase = (text) => text.charAt(0).toUpperCase() + text.slice(1).replace("_", " ");
export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

let toastTimer;

export function showToast(text, { warning = false } = {}) {
  const toastElement = Object.assign($("#toast"), { textContent: text, hidden: false });
  toastElement.classList.toggle("warning", warning);
  clearTimeout(toastTimer);
  if (!warning) toastTimer = setTimeout(() => (toastElement.hidden = true), 5000);
}

export const showErrorToast = (error) => showToast(error.message, { warning: true });

export function showToastOnNextPage(text, options = {}) {
  sessionStorage.toast = JSON.stringify([text, options]);
}

// `handler` returns whether it consumed the key. Text input and Enter on a control keep their defaults.
export function onKey(handler) {
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]")) return;
    if (event.target.matches("input:not([type=checkbox]), select, textarea")) return;
    if (event.key === "Enter" && event.target.matches("a, button, summary")) return;
    if (handler(event)) event.preventDefault();
  });
}

if (sessionStorage.toast) showToast(...JSON.parse(sessionStorage.toast));
sessionStorage.removeItem("toast");
$("#toast").addEventListener("click", ({ target }) => (target.hidden = true));

// A page restored from the back/forward cache could show a stale decision.
addEventListener("pageshow", (event) => event.persisted && location.reload());

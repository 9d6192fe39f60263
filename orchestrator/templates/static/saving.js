// Submitting a decision once the images have loaded, and reporting the outcome.
import { callApi } from "./api.js";
import { $, $$, sleep, showToastOnNextPage } from "./common.js";

const HTTP_CONFLICT = 409;
const IMAGE_RETRY_DELAY_MS = 3000;
const IMAGE_NOT_LOADED_MESSAGE = "The picture has not loaded, so nothing can be decided yet.";

let isSaving = false;
let areImagesLoaded = false;

export function showSaveStatus(text, { warning = false } = {}) {
  Object.assign($("#saving"), { textContent: text, className: warning ? "warning" : "" });
}

async function loadImage(image) {
  const { href } = image.dataset;
  for (let attempt = 0; ; attempt += 1) {
    const isLoaded = new Promise((resolve) => {
      image.onload = () => resolve(true);
      image.onerror = () => resolve(false);
    });
    // The browser repeats a failed request only if the URL changes.
    image.setAttribute("href", attempt ? `${href}${href.includes("?") ? "&" : "?"}try=${attempt}` : href);
    if (await isLoaded) return;
    showSaveStatus(IMAGE_NOT_LOADED_MESSAGE, { warning: true });
    await sleep(IMAGE_RETRY_DELAY_MS);
  }
}

export async function loadImages() {
  await Promise.all($$(".stage image").map(loadImage));
  if ($("#saving").textContent === IMAGE_NOT_LOADED_MESSAGE) showSaveStatus("");
  areImagesLoaded = true;
  document.body.classList.add("ready");
}

// Resolves to the response body, or to null on failure. After a success the page navigates away,
// so `isSaving` stays true and blocks further requests.
export async function saveDecision(path, body, draft) {
  if (!areImagesLoaded) showSaveStatus(IMAGE_NOT_LOADED_MESSAGE, { warning: true });
  if (isSaving || !areImagesLoaded) return null;
  isSaving = true;
  showSaveStatus("Saving…");
  try {
    await draft.flush();
    const result = await callApi(path, body);
    showSaveStatus("Saved.");
    return result;
  } catch (error) {
    if (error.status === HTTP_CONFLICT) {
      showToastOnNextPage(error.message, { warning: true });
      location.reload();
      return null;
    }
    const isOutcomeUnknown = !error.status || error.status >= 500;
    const text = isOutcomeUnknown
      ? `${error.message} It is not known whether this was saved. Save again: it is stored only once.`
      : `Not saved. ${error.message}`;
    showSaveStatus(text, { warning: true });
    isSaving = false;
    return null;
  }
}

// Unsaved contour edits. The server stores them; localStorage holds a copy until they are synced.
import { callApi, userName } from "./api.js";

const DEBOUNCE_MS = 400;
const RETRY_DELAY_MS = 3000;

// A copy synced after `performance.timeOrigin` is kept: it can be newer than the draft embedded in the page.
function removeSyncedCopies() {
  for (const [key, text] of Object.entries(localStorage)) {
    const isSynced = key.startsWith("draft ") && JSON.parse(text).sentAt < performance.timeOrigin;
    if (isSynced) localStorage.removeItem(key);
  }
}

const isEmpty = (changes) => Object.keys(changes).length === 0;

export class Draft {
  #latestChanges = {};
  #unsentChanges = null;
  #timer;
  #requestQueue = Promise.resolve();

  constructor({ id, sampled, draft }) {
    this.apiPath = `page/photographs/${id}/draft`;
    this.storageKey = `draft ${document.body.dataset.store} ${id} ${sampled}`;
    this.sampled = sampled;
    removeSyncedCopies();
    const localCopy = JSON.parse(localStorage.getItem(this.storageKey));
    const isSameUser = localCopy && ["", userName].includes(localCopy.person);
    // The unsaved changes from the previous page load.
    this.initialChanges = isSameUser ? localCopy.changes : (draft ?? {});
    if (isSameUser) this.saveChanges(this.initialChanges);
    addEventListener("pagehide", () => this.#postChanges({ keepalive: true }));
    // Tabs share one draft. If another tab discards it, the changes that this tab displays are saved again.
    addEventListener("storage", ({ key, newValue }) => {
      const isDiscarded = key === this.storageKey && newValue && isEmpty(JSON.parse(newValue).changes);
      if (isDiscarded && !isEmpty(this.#latestChanges)) this.saveChanges(this.#latestChanges);
    });
  }

  saveChanges(changes) {
    this.#latestChanges = this.#unsentChanges = changes;
    localStorage.setItem(this.storageKey, JSON.stringify({ person: userName, changes }));
    this.#scheduleFlush(DEBOUNCE_MS);
  }

  // Resolves once no draft request is in flight, so that none can arrive after a decision.
  flush() {
    clearTimeout(this.#timer);
    return (this.#requestQueue = this.#requestQueue.then(() => this.#postChanges()));
  }

  // Called once the server has stored the changes as a decision and deleted its draft.
  clearLocalCopy() {
    this.#latestChanges = {};
    this.#unsentChanges = null;
    localStorage.removeItem(this.storageKey);
  }

  #scheduleFlush(delayMs) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.flush(), delayMs);
  }

  async #postChanges(options) {
    const changes = this.#unsentChanges;
    if (!changes) return;
    try {
      await callApi(this.apiPath, { ...changes, sampled: this.sampled }, options);
      if (this.#unsentChanges !== changes) return;
      this.#unsentChanges = null;
      localStorage.setItem(this.storageKey, JSON.stringify({ person: userName, changes, sentAt: Date.now() }));
    } catch {
      this.#scheduleFlush(RETRY_DELAY_MS);
    }
  }
}

// Removes patient data from the screen of every tab when the session ends.
import { callApi, leavePage, userName } from "./api.js";
import { $, showErrorToast } from "./common.js";

const POLL_INTERVAL_MS = 10_000;
const channel = new BroadcastChannel(document.body.dataset.store);

// `callApi` blanks the page on a 401.
async function checkSession() {
  const session = await callApi("page/name").catch(() => null);
  const hasOtherUser = session && $("#fixed-person") && session.person !== userName;
  if (hasOtherUser) leaveAfterLogout();
}

function leaveAfterLogout() {
  sessionStorage.clear();
  leavePage("/");
}

channel.onmessage = leaveAfterLogout;
$("#log-out")?.addEventListener("click", () =>
  callApi("page/logout", {}).then(() => {
    channel.postMessage("logout");
    leaveAfterLogout();
  }, showErrorToast),
);

setInterval(checkSession, POLL_INTERVAL_MS);
document.addEventListener("visibilitychange", () => document.hidden || checkSession());
addEventListener("pageshow", ({ persisted }) => persisted && checkSession());

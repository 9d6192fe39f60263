// API client. A request that requires a login or a user name prompts for it in a dialog and is retried.
import { $, showErrorToast } from "./common.js";

const HTTP_LOGIN_REQUIRED = 401;
const HTTP_NAME_REQUIRED = 428;
const TIMEOUT_MS = 40_000;

export let userName = $("#person")?.defaultValue ?? $("#fixed-person").textContent;
// Promises of the open dialogs, shared so that concurrent requests wait for the same prompt.
let pendingLogin = null;
let pendingNamePrompt = null;

function showConnectionError(message) {
  Object.assign($("#connection"), { textContent: message, hidden: !message });
}

// Blanks the page at once, since the navigation may be slow or fail.
export function leavePage(url) {
  document.documentElement.hidden = true;
  if (url) location.replace(url);
  else location.reload();
}

// POSTs `body` if given: FormData unchanged, anything else as JSON. A thrown error has the HTTP `status`,
// or 0 without a response, in which case the server may or may not have processed the request.
async function sendRequest(path, body, options = {}) {
  const isForm = body instanceof FormData;
  let response, text;
  try {
    response = await fetch(`/api/${path}`, {
      method: body ? "POST" : "GET",
      headers: body && !isForm ? { "Content-Type": "application/json" } : {},
      body: isForm ? body : JSON.stringify(body),
      signal: isForm ? null : AbortSignal.timeout(TIMEOUT_MS),
      ...options,
    });
    text = await response.text();
  } catch {
    response = null;
  }
  if (response?.headers.get("X-Login") === "account") {
    // The reload shows the login form. This request is abandoned with the page.
    leavePage();
    await new Promise(() => {});
  }
  const isJson = response?.headers.get("Content-Type") === "application/json";
  // A 5xx response that is not JSON comes from a proxy whose upstream server is down.
  if (!response || (response.status >= 500 && !isJson)) {
    if (!options.keepalive) showConnectionError("The server does not answer. This page goes on once it is back.");
    throw Object.assign(new Error("The server does not answer."), { status: 0 });
  }
  const payload = isJson && text ? JSON.parse(text) : null;
  showConnectionError(response.status === 503 && !isForm ? payload.detail : "");
  // A proxy may redirect an expired session to its own login page.
  const isProxyRedirect = response.redirected && !isJson;
  if (response.ok && !isProxyRedirect) return payload;
  const message = payload?.detail ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: isProxyRedirect ? HTTP_LOGIN_REQUIRED : response.status });
}

export async function callApi(path, body, options) {
  for (;;) {
    await pendingLogin;
    try {
      return await sendRequest(path, body, options);
    } catch (error) {
      if (error.status === HTTP_LOGIN_REQUIRED) pendingLogin ??= logIn().finally(() => (pendingLogin = null));
      else if (error.status !== HTTP_NAME_REQUIRED) throw error;
      else if (!(await promptForName())) throw error;
    }
  }
}

// Resolves to true once `onSubmit` has succeeded, and to false if the dialog is closed first.
function promptWithDialog(dialog, onSubmit) {
  const form = $("form", dialog);
  $(".warning", form).textContent = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => dialog.open || resolve(false);
    form.onsubmit = async (event) => {
      event.preventDefault();
      try {
        await onSubmit(Object.fromEntries(new FormData(form)));
        resolve(true);
        dialog.close();
        form.reset();
      } catch (error) {
        $(".warning", form).textContent = error.message;
      }
    };
  });
}

async function logIn() {
  const onSubmit = ({ token = "" }) => {
    const tokenInUrl = token.match(/[?&]token=([^&\s]+)/)?.[1];
    return sendRequest(`page/name?token=${tokenInUrl ?? encodeURIComponent(token)}`);
  };
  // Every request requires a session, so the dialog reopens if it is closed.
  document.body.classList.add("logged-out");
  while (!(await promptWithDialog($("#ask-login"), onSubmit)));
  document.body.classList.remove("logged-out");
  if (userName && $("#person")) await promptForName();
}

function promptForName() {
  $("#ask-name input").value ||= userName;
  const onSubmit = async (fields) => setUserName(await sendRequest("page/name", fields));
  return (pendingNamePrompt ??= promptWithDialog($("#ask-name"), onSubmit).finally(() => (pendingNamePrompt = null)));
}

function setUserName(session) {
  userName = $("#person").value = session.person;
}

$("#person")?.addEventListener("change", async ({ target }) => {
  target.blur();
  // `keepalive` lets the request complete if the user navigates away immediately.
  await callApi("page/name", { person: target.value }, { keepalive: true }).then(setUserName, showErrorToast);
  target.value = userName;
});

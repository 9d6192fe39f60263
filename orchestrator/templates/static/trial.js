// "Try another limit" takes either a capacity or a CDR limit, so typing in one field clears the other.
import { $, $$ } from "./common.js";

$("#trial").addEventListener("input", ({ target }) => {
  for (const field of $$("#trial input:not([type=hidden])")) if (field !== target) field.value = "";
});

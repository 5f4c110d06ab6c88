// Keeps the settings, and checks each as it is typed.

import { byId, setText } from "./dom.js";
import { loadValue, onChange, saveValue } from "./storage.js";

const FIELDS = { system: "system", temperature: "temperature", maxTokens: "max-tokens" };
const NUMBERS = {
  temperature: [/^(\d{1,9}([.,]\d*)?|[.,]\d+)$/, "The temperature must be a number of 0 or more, such as 0.7."],
  maxTokens: [/^0*[1-9]\d{0,8}$/, "The most tokens must be a whole number of 1 or more, or empty for the default."],
};

const textOf = (name) => byId(FIELDS[name]).value.trim();
const isValid = (name) => !textOf(name) || NUMBERS[name][0].test(textOf(name));
const numberOf = (name) => (textOf(name) && isValid(name) ? Number(textOf(name).replace(",", ".")) : undefined);

export const requestSettings = () => ({
  system: byId("system").value,
  temperature: numberOf("temperature"),
  max_tokens: numberOf("maxTokens"),
});

/** What has been typed already is kept. */
export async function startSettings() {
  for (const [name, id] of Object.entries(FIELDS)) {
    const [field, key] = [byId(id), `setting/${name}`];
    const restore = async (isWanted) => {
      const value = await loadValue(key);
      if (isWanted()) field.value = value ?? "";
      showProblems();
    };
    field.oninput = () => {
      showProblems();
      saveValue(key, field.value);
    };
    onChange(({ value, isForeign }) => value === key && isForeign && restore(() => true));
    await (field.value ? field.oninput() : restore(() => !field.value));
  }
}

function showProblems() {
  const wrong = Object.keys(NUMBERS).filter((name) => !isValid(name));
  for (const name of Object.keys(NUMBERS)) byId(FIELDS[name]).setAttribute("aria-invalid", wrong.includes(name));
  setText(byId("settings-problem"), wrong.map((name) => NUMBERS[name][1]).join(" "));
  return wrong;
}

/** Returns whether all are valid, and otherwise leads the user to the first that is not. */
export function checkSettings() {
  const [wrong] = showProblems();
  if (!wrong) return true;
  byId("settings").open = true;
  byId(FIELDS[wrong]).focus();
  return false;
}

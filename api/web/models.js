// Offers a router's models, each with its status.

import { byId, setText } from "./dom.js";
import { chooseModel, chosenModel } from "./server.js";

const STATUS = { loaded: "loaded", loading: "loading", sleeping: "asleep", unloaded: "not loaded" };

/** Returns the entry of the chosen model. Options are changed in place, so that an open list stays open. */
export function showModels(models) {
  const select = byId("models");
  if (!models.some(({ id }) => id === chosenModel()))
    chooseModel((models.find(({ meta }) => meta) ?? models[0])?.id ?? "");
  select.length = models.length;
  models.forEach(({ id, status }, index) => {
    if (select.options[index].value !== id) select.options[index].value = id;
    setText(select.options[index], `${id} (${status.failed ? "failed to load" : STATUS[status.value]})`);
  });
  if (select.value !== chosenModel()) select.value = chosenModel();
  return models.find(({ id }) => id === chosenModel());
}

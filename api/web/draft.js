// Keeps the text and images of the message that is being written, for each chat and each question that is being edited.
// A tab's own text comes first, so that two tabs on one chat keep their drafts apart.

import { button, byId, html } from "./dom.js";
import { showProblem } from "./notices.js";
import { loadValue, onChange, saveValue } from "./storage.js";

let name = null;
let images = [];
let isLoading = false;
let hasOwnImages = false;

export const draft = () => ({ name, text: byId("draft").value, images });

export function startDraft() {
  onChange(async ({ value, isForeign }) => {
    if (!isForeign || !value || (await loadValue(value)) !== undefined) return;
    // Another tab has sent its message, and has forgotten the stored draft with it.
    if (value === name && sessionStorage.getItem(name)) saveText();
    if (value === `${name}/images` && hasOwnImages && images.length) changeImages(images);
  });
  byId("draft").oninput = saveText;
  byId("draft").onpaste = (event) => byId("attach").hidden || attach(event.clipboardData.files);
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = ({ target }) => attach(target.files).then(() => (target.value = ""));
}

/** Shows a chat's draft. That of an edited question starts as the question. */
export async function openDraft(chat, edited) {
  const wanted = `draft/${chat}/${edited?.id ?? ""}`;
  if (name === wanted) return;
  if (name) byId("draft").value = "";
  [name, isLoading, hasOwnImages] = [wanted, true, false];
  showImages([]);
  const [text, stored] = await Promise.all([
    sessionStorage.getItem(name) ?? loadValue(name),
    loadValue(`${name}/images`),
  ]);
  if (name !== wanted) return;
  const typed = byId("draft").value;
  [byId("draft").value, isLoading] = [(text ?? edited?.content ?? "") + typed, false];
  showImages([...(stored ?? edited?.images ?? []), ...images]);
  if (typed) saveText();
  if (edited) byId("draft").focus();
}

export function forgetDraft(forgotten) {
  sessionStorage.removeItem(forgotten);
  return Promise.all([saveValue(forgotten), saveValue(`${forgotten}/images`)]);
}

export function showDraft(text, urls) {
  byId("draft").value = text;
  showImages(urls);
}

function saveText() {
  if (!name || isLoading) return;
  const text = byId("draft").value;
  saveValue(name, text);
  sessionStorage.removeItem(name); // if the text is too long for it, an older one must not come first
  sessionStorage.setItem(name, text);
}

async function attach(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(file);
    });
    if (reader.error || !file.type.startsWith("image/")) showProblem(`${file.name} cannot be read as an image.`);
    else await changeImages([...images, reader.result]);
  }
}

function changeImages(urls) {
  hasOwnImages = true;
  showImages(urls);
  return saveValue(`${name}/images`, urls);
}

function showImages(urls) {
  images = urls;
  const tiles = urls.map((src, index) => {
    const remove = button("×", () => changeImages(urls.toSpliced(index, 1)), {
      "aria-label": `Remove image ${index + 1}`,
    });
    return html("span", {}, html("img", { src, alt: `Image ${index + 1}` }), remove);
  });
  byId("attachments").replaceChildren(...tiles);
}

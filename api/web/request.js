// Builds the request for a reply.

import { requestSettings } from "./settings.js";

/** Leaves out empty replies and joins turns of one role, since templates want roles to alternate. */
function joined(turns) {
  const result = [];
  for (const { role, content, reasoning, images = [] } of turns) {
    const last = result.at(-1);
    if (role === "assistant" && !content && !reasoning) continue;
    if (last?.role !== role) result.push({ role, content, reasoning, images });
    else Object.assign(last, { content: `${last.content}\n\n${content}`, images: [...last.images, ...images] });
  }
  return result;
}

/** `turns` ends with the reply, which is continued if it has any text. */
export function requestFor(turns) {
  const { system, ...options } = requestSettings();
  const messages = joined(turns).map(({ role, content, reasoning, images }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return {
      role,
      content: parts.length ? [...parts, { type: "text", text: content }] : content,
      reasoning_content: reasoning || undefined,
    };
  });
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    continue_final_message: messages.at(-1)?.role === "assistant" || undefined,
    ...options,
    stream: true,
    return_progress: true,
    timings_per_token: true,
  };
}

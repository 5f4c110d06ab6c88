// Shows the turns of the open chat, each with its buttons.

import { conversation } from "./conversation.js";
import { button, byId, copy, html, setText } from "./dom.js";
import { figuresOf, lines } from "./figures.js";
import { showMarkdown } from "./markdown.js";
import { attempt, offerUndo } from "./notices.js";

const NEAR_THE_END_PX = 40;

let articles = new Map(); // those that are shown, by chat and turn
let isScheduled = false;
let follows = true;

export function startTurns() {
  const list = byId("turns");
  const keepAtEnd = () => follows && getSelection().isCollapsed && (list.scrollTop = list.scrollHeight);
  let scrolledTo = 0;
  list.onscroll = () => {
    const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < NEAR_THE_END_PX;
    [follows, scrolledTo] = [isAtEnd || (follows && list.scrollTop >= scrolledTo), list.scrollTop];
  };
  new MutationObserver(keepAtEnd).observe(list, { subtree: true, childList: true, characterData: true });
  new ResizeObserver(keepAtEnd).observe(list);
  conversation.addEventListener("change", () => {
    if (!isScheduled) requestAnimationFrame(draw);
    isScheduled = true;
  });
}

export function scrollToEnd() {
  follows = true;
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

function draw() {
  isScheduled = false;
  const [list, before, isBusy] = [byId("turns"), articles, Boolean(conversation.running)];
  articles = new Map();
  for (const turn of conversation.turns) {
    const key = `${turn.chat}/${turn.id}`;
    articles.set(key, before.get(key) ?? newArticle(turn));
    fill(articles.get(key), turn, isBusy);
  }
  for (const [key, article] of before) if (!articles.has(key)) article.remove();
  if (!list.children.length) follows = true;
  [...articles.values()].forEach(
    (article, index) => article === list.children[index] || list.insertBefore(article, list.children[index]),
  );
  list.setAttribute("aria-busy", isBusy);
}

function newArticle({ id, role, images = [] }) {
  const isQuestion = role === "user";
  const noun = isQuestion ? "question" : "reply";
  const turn = () => conversation.turns.find((each) => each.id === id);
  const move = (step) => {
    const branches = conversation.tree.branchesOf(turn());
    return conversation.showBranch(branches[branches.findIndex((each) => each.id === id) + step]);
  };
  const remove = async () => offerUndo(`The ${noun} is deleted.`, await conversation.delete(turn()));
  const action = (text, label, work) =>
    button(text, (event) => attempt(() => work(event)), { class: "quiet", "aria-label": label });
  return html(
    "article",
    { class: role, "aria-label": isQuestion ? "You" : "Reply" },
    ...images.map((src) => html("img", { src, alt: "An attached image" })),
    html("details", { class: "thinking" }, html("summary", {}, "Reasoning"), html("div", { class: "reasoning" })),
    html("div", { class: "text", dir: "auto" }),
    html("p", { class: "problem" }),
    html("footer", {}, html("details", {}, html("summary"), html("div"))),
    html(
      "div",
      { class: "actions" },
      html(
        "span",
        { class: "branches" },
        action("‹", "Previous branch", () => move(-1)),
        html("span"),
        action("›", "Next branch", () => move(1)),
      ),
      action("Copy", `Copy ${noun}`, ({ target }) => copy(target, turn().content)),
      html(
        "span",
        { class: "changes" },
        isQuestion && action("Edit", "Edit question", () => conversation.open(conversation.id, id)),
        action("Delete", `Delete ${noun}`, remove),
      ),
    ),
  );
}

function fill(article, turn, isBusy) {
  const part = (selector) => article.querySelector(`:scope > ${selector}`);
  const branches = conversation.tree.branchesOf(turn);
  const place = branches.findIndex(({ id }) => id === turn.id);
  const [previous, position, next] = part(".actions > .branches").children;
  setText(position, `${place + 1}/${branches.length}`);
  [previous.disabled, next.disabled, position.parentNode.hidden] = [
    place === 0,
    place === branches.length - 1,
    branches.length < 2,
  ];
  for (const each of part(".actions > .changes").children) each.disabled = isBusy;
  article.classList.toggle("running", Boolean(turn.stream));
  article.classList.toggle("edited", turn.id === conversation.edited?.id);

  (turn.role === "user" ? setText : showMarkdown)(part(".text"), turn.content);
  setText(part(".thinking > .reasoning"), turn.reasoning ?? "");
  setText(part(".thinking > summary"), turn.stream && !turn.content ? "Reasoning…" : "Reasoning");
  part(".thinking").hidden = !turn.reasoning;
  setText(part(".problem"), turn.problem ?? "");

  const [summary, details] = figuresOf(turn);
  part("footer").hidden = !summary;
  setText(part("footer summary"), summary);
  const detail = part("footer > details > div");
  if (detail.textContent !== details.join("")) detail.replaceChildren(...lines(details));
}

// Draws one step of a match: its picture, and what each seat saw, said and did.

// A prompt that the reader has opened stays open, to be followed through the match.
let promptsAreOpen = false;

function drawPicture(frame, { rows, style, labels, caption }) {
  const widest = Math.max(1, ...rows.map((row) => row.length));
  const tile = ([text, tone]) => html("span", { class: `tile ${tone}` }, text);
  const drawn = rows.map((row, n) => html("div", { class: "tiles" }, ...row.map(tile), html("small", {}, labels[n])));
  fill(frame, { "data-style": style, style: `--size: ${clamp(16 / widest, 1.2, 3.2)}rem` });
  frame.replaceChildren(...drawn, html("p", { class: "note" }, caption));
}

function drawLine(replays, match, { seat, verb, text, prompt, fault, reward, role, advantage, actions }) {
  const words = (place) => html("p", { class: "words" }, match.texts[place]);
  const who = html("bdi", {}, replays.names[match.seats[seat].player]);
  const earned = reward !== undefined && html("b", {}, signed(reward));
  return html(
    "div",
    { class: verb, style: `--seat: ${colour(seat)}` },
    html("p", { class: "note" }, who, ` ${verb} `, role !== undefined && html("bdi", {}, `(${role})`), earned),
    words(text),
    fault && html("p", { class: "fault" }, `Fault: ${fault}`),
    advantage !== undefined && drawAdvantage(advantage),
    actions && drawProbabilities(actions),
    prompt !== undefined && drawPrompt(listMessages(match, prompt).map(([role, place]) => html("div", {}, html("small", {}, role), words(place)))),
  );
}

// Each node of `match.messages` is [parent index, role, text index]. A prompt is the path to one of them.
function listMessages(match, lastIndex) {
  const messages = [];
  for (let index = lastIndex; index !== null; index = match.messages[index][0]) messages.push(match.messages[index].slice(1));
  return messages.reverse();
}

function drawPrompt(messages) {
  const summary = html("summary", { class: "note" }, "The whole prompt");
  const details = Object.assign(html("details", {}, summary, ...messages), { open: promptsAreOpen });
  summary.onclick = () => (promptsAreOpen = !details.open);
  return details;
}

function drawAdvantage(advantage) {
  const [tone, meaning] = { 1: ["good", "above"], 0: ["", "level with"], [-1]: ["bad", "below"] }[Math.sign(advantage)];
  return html("p", { class: "advantage note" }, "Advantage ", html("b", { class: tone }, signed(advantage)), `, ${meaning} its baseline`);
}

function drawProbabilities(actions) {
  const row = ([action, chance, wasDrawn]) =>
    html(
      "li",
      { class: wasDrawn ? "drawn" : "" },
      html("bdi", {}, action),
      html("span", { class: "bar", style: `--share: ${chance * 100}%` }),
      html("span", {}, chance > 0 && chance < 0.0005 ? "<0.1%" : `${(chance * 100).toFixed(1)}%`),
    );
  const heading = actions.length > 1 ? "The probability of each action" : "The probability of this action";
  return html("div", { class: "probabilities" }, html("p", { class: "note" }, heading), html("ul", {}, ...actions.map(row)));
}

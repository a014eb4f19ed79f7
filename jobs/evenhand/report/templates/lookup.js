// Finds items in the page's own data. Text from that data is only ever added as text nodes.
const data = JSON.parse(document.getElementById("lookup-data").textContent);
const box = document.getElementById("lookup-query");
const results = document.getElementById("lookup-results");
const MOST_MATCHES = 20;

const plain = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase().trim();
const number = (value) => value.toLocaleString("en");
const items = data.rows.map(([id, title, sales, isTail, isOnOffer, holding, shelves]) => (
  {id, title, sales, isTail, isOnOffer, holding, shelves, text: plain(`${id} ${title}`)}
));

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function name(item) {
  const id = item.title ? [" ", element("bdi", "id", item.id)] : [];
  return [element("bdi", "", item.title || item.id), ...id];
}

function link(item) {
  const button = element("button", "", ...name(item));
  button.onclick = () => {
    box.value = item.id;
    results.replaceChildren(card(item));
  };
  return element("li", "", button);
}

function card(item) {
  const facts = [
    `Sales: ${number(item.sales)}.`,
    item.isTail ? "It is in the long tail." : "It is among the most popular items.",
    item.isOnOffer ? "" : "It may not be listed: it is blocked, unavailable or has stopped selling.",
  ];
  const exposure = data.lists.map(([shelf, lists], at) => {
    const where = shelf ? `lists of the shelf ${shelf}` : "main lists";
    return element("li", "", `It is on ${number(item.holding[at])} of the ${number(lists)} ${where}.`);
  });
  const shelves = (item.shelves || []).map((list, at) => element(
    "div", "",
    element("h4", "", `Its shelf ${data.shelves[at]}`),
    list.length ? element("ol", "", ...list.map((row) => link(items[row]))) : "It is empty.",
  ));
  if (!item.shelves && data.shelves.length) shelves.push("Its own shelves are left out of this page.");
  const about = element("div", "", element("h4", "", "Its exposure"), element("ul", "", ...exposure));
  return element(
    "div", "card",
    element("h3", "", ...name(item)),
    element("p", "", facts.join(" ")),
    element("div", "thirds", about, ...shelves),
  );
}

function search() {
  const query = plain(box.value);
  if (!query) return results.replaceChildren();
  const words = query.split(/\s+/);
  const matches = items.filter((item) => words.every((word) => item.text.includes(word)));
  matches.sort((one, other) => other.sales - one.sales);
  const first = matches.find((item) => item.id === box.value.trim())
    || matches.find((item) => plain(item.id) === query || plain(item.title) === query)
    || matches[0];
  if (!first) return results.replaceChildren(element("p", "", "No item on this page matches."));
  results.replaceChildren(card(first));
  const others = matches.filter((item) => item !== first);
  if (!others.length) return;
  const shown = others.length > MOST_MATCHES ? `; these ${MOST_MATCHES} sell best` : "";
  results.append(
    element("h4", "", `Other matches: ${number(others.length)}${shown}`),
    element("ul", "matches", ...others.slice(0, MOST_MATCHES).map(link)),
  );
}

box.oninput = search;
box.disabled = false;

"use strict";
// A row is a layer or a stretch between layers. It has a figure for each side, drawn when the row first opens.
// Every text from the model enters the page as a text node.

const { rows, sources } = JSON.parse(document.getElementById("data").textContent);
const SIDES = { before: "Before: PyTorch ops", after: "After: fused ops" };
const [MIN_ZOOM, MAX_ZOOM, ZOOM_STEP] = [0.15, 4, 1.25];
const $ = (id) => document.getElementById(id);
const board = $("board");
const folds = [];
const nodes = [];
let [zoom, selected, hits, hitNumber] = [1, null, [], -1];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const copyOf = (id) => $(id).content.firstElementChild.cloneNode(true);
const isSetback = ([kind]) => kind !== "fused";
const inGraphOf = (node, test) => nodes.filter((n) => n.row.graph === node.row.graph && !n.isPort && test(n));

// Rows and folds

function addRow(row, index) {
  const fold = (folds[row.fold] ??= { rows: [], isUnfolded: false });
  fold.rows.push(row);
  for (const side in SIDES) {
    for (const node of row[side].nodes) nodes.push(Object.assign(node, { row, side }));
  }
  if (rows.at(-1).graph > 0 && row.graph !== rows[index - 1]?.graph) {
    board.append(element("h2", {}, `Graph ${row.graph + 1}`));
  }
  row.element = element("details", { className: "row", ontoggle: () => draw(row) }, element("summary"));
  board.append(row.element);
}

function showFold(fold) {
  const count = fold.rows.length;
  fold.rows.forEach((row, index) => {
    row.element.hidden = index > 0 && !fold.isUnfolded;
    const isFolded = count > 1 && !fold.isUnfolded;
    const { before, generated, left } = row.launches ?? {};
    const setbacks = row.before.nodes.flatMap((node) => (node.isPort ? [] : node.remarks)).filter(isSetback).length;
    const counts = `${before} launches → ${generated + left} (${generated} generated, ${left} left to torch)`;
    const toggle = (event) => {
      event.preventDefault();
      fold.isUnfolded = !fold.isUnfolded;
      showFold(fold);
      fold.rows[fold.isUnfolded ? 1 : 0].element.scrollIntoView({ block: fold.isUnfolded ? "center" : "nearest" });
    };
    const button = element("button", { onclick: toggle }, isFolded ? `Unfold ${count} layers` : "Fold");
    const parts = [
      element("b", {}, isFolded ? row.foldTitle : row.title),
      count > 1 && index === 0 && button,
      row.launches && element("span", { className: "counts" }, (isFolded ? "each: " : "") + counts),
      setbacks > 0 && element("span", { className: "flag" }, `${setbacks} not fused`),
    ];
    row.element.firstChild.replaceChildren(...parts.filter(Boolean));
  });
}

function draw(row) {
  if (row.isDrawn) return;
  row.isDrawn = true;
  const panes = Object.entries(SIDES).map(([side, heading]) => {
    const svg = copyOf(`figure-${row[side].figure}`);
    svg.style.setProperty("--width", `${svg.viewBox.baseVal.width * 1.2}px`);
    for (const box of svg.querySelectorAll(".node")) {
      const node = row[side].nodes[box.querySelector("title").textContent.slice(1)];
      Object.assign(box, { tabIndex: 0, onclick: () => select(node) });
      box.onkeydown = (event) => event.key === "Enter" && select(node);
      box.classList.toggle("hit", Boolean(node.isHit));
      node.box = box;
    }
    for (const label of svg.querySelectorAll(".cluster > text")) {
      label.classList.add("group-label"); // over the edges that cross it
      label.setAttribute("stroke", label.parentNode.querySelector("path").getAttribute("fill"));
      svg.querySelector(".graph").append(label);
    }
    svg.querySelectorAll("title").forEach((title) => title.remove());
    svg.querySelectorAll("[id]").forEach((part) => part.removeAttribute("id"));
    return element("div", { className: `pane ${side}` }, element("div", {}, element("h3", {}, heading), svg));
  });
  row.element.append(element("div", { className: "panes" }, ...panes));
}

function reveal(node) {
  const fold = folds[node.row.fold];
  fold.isUnfolded ||= node.row !== fold.rows[0];
  showFold(fold);
  node.row.element.open = true;
  draw(node.row);
  select(node);
  node.box.scrollIntoView({ block: "center", inline: "nearest" });
}

// The panel

function select(node) {
  board.querySelectorAll(".selected, .partner").forEach((box) => box.classList.remove("selected", "partner"));
  selected = node;
  $("overview").hidden = Boolean(node);
  $("details").hidden = !node;
  if (!node) return;
  const partners = inGraphOf(node, (n) => (node.call ? n.call === node.call : n.name === node.name));
  for (const partner of partners) partner.box?.classList.add("partner");
  node.box.classList.add("selected");
  $("details").replaceChildren(...describe(node, partners).filter(Boolean));
  $("details").parentElement.scrollTop = 0;
}

function describe(node, partners) {
  const [place, code] = sources[node.source];
  const fused = partners.find((other) => other.kernels);
  const origin = node.isPort && partners.find((n) => n.name === node.name && n.side === node.side && n.row !== node.row);
  const remarks = [...(fused?.remarks ?? []), ...node.remarks.filter((remark) => !fused || isSetback(remark))];
  const section = (title, parts) => parts.length > 0 && element("section", {}, element("h3", {}, title), ...parts);
  const cell = (text) => element("td", {}, element("code", {}, text));
  const tensors = [...node.inputs, ...node.outputs.map((type) => [`→ ${node.kernels ? "result" : node.name}`, type])];
  const kernel = (name, index, all) =>
    element("details", { open: index === all.length - 1 }, element("summary", {}, name), copyOf(`kernel-${name}`));
  return [
    element("button", { className: "close", ariaLabel: "Close", onclick: () => select(null) }, "×"),
    element("h2", {}, node.op),
    element("p", {}, element("code", {}, node.module || "the model")),
    origin && element("button", { onclick: () => reveal(origin) }, `Computed in: ${origin.row.title}`),
    node.isGone && element("p", { className: "remark fused" }, "After the rewrite, nothing needs this any more."),
    section("Remarks", remarks.map((remark) => remarkElement("p", remark))),
    section("Tensors", tensors.length ? [element("table", {}, ...tensors.map((t) => element("tr", {}, ...t.map(cell))))] : []),
    section("Source", place ? [element("code", {}, place), code && element("pre", { className: "line" }, code)] : []),
    section("Generated Triton", (fused?.kernels ?? []).map(kernel)),
  ];
}

function remarkElement(tag, [kind, rule, module, reason], properties = {}) {
  const text = ` ${rule} in ${module || "the model"}: ${reason}`;
  return element(tag, { className: `remark ${kind}`, ...properties }, element("b", {}, kind), text);
}

function listSetbacks() {
  const buttons = folds.flatMap(({ rows: [first, ...others] }) =>
    first.before.nodes.flatMap((node) =>
      (node.isPort ? [] : node.remarks.filter(isSetback)).map((remark) => {
        const button = remarkElement("button", remark, { onclick: () => reveal(node) });
        if (others.length) button.append(` (and in ${others.length} more like it)`);
        return button;
      }),
    ),
  );
  if (buttons.length) $("setbacks").append(element("h3", {}, "Not fused"), ...buttons);
}

// Search covers the folded layers too.

function search() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const node of nodes) {
    const facts = [node.op, node.name, node.module, sources[node.source][0], node.outputs, node.remarks, node.kernels];
    node.text ??= facts.join(" ").toLowerCase();
    node.isHit = words.length > 0 && words.every((word) => node.text.includes(word)) && !(node.isPort && node.inputs.length);
    node.box?.classList.toggle("hit", node.isHit);
  }
  [hits, hitNumber] = [nodes.filter((node) => node.isHit), -1];
  $("hits").value = words.length ? `${hits.length} found` : "";
}

function goToHit(step) {
  if (!hits.length) return;
  hitNumber = (Math.max(hitNumber, step < 0 ? 0 : -1) + step + hits.length) % hits.length;
  $("hits").value = `${hitNumber + 1} of ${hits.length}`;
  reveal(hits[hitNumber]);
}

// Zoom and pan

function zoomTo(wanted, x = board.clientWidth / 2, y = 0) {
  const next = Math.min(Math.max(wanted, MIN_ZOOM), MAX_ZOOM);
  const [left, top] = [(board.scrollLeft + x) * (next / zoom) - x, (board.scrollTop + y) * (next / zoom) - y];
  zoom = next;
  board.style.setProperty("--zoom", zoom);
  $("zoom-fit").textContent = `${Math.round(zoom * 100)}%`;
  board.scrollTo(left, top);
}

function fit(least = MIN_ZOOM) {
  const width = (row) => [...row.querySelectorAll("svg")].reduce((sum, svg) => sum + svg.getBoundingClientRect().width, 0);
  const widest = Math.max(1, ...[...board.querySelectorAll(".row[open]:not([hidden])")].map(width)) / zoom;
  zoomTo(Math.max(Math.min((board.clientWidth - 80) / widest, 1), least), 0);
}

board.addEventListener(
  "wheel",
  (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomTo(zoom * Math.exp(-event.deltaY / 400), event.clientX - board.offsetLeft, event.clientY - board.offsetTop);
  },
  { passive: false },
);
board.onpointermove = (event) => {
  if (event.buttons === 1 && event.pointerType === "mouse" && event.target.closest(".panes")) {
    board.scrollBy(-event.movementX, -event.movementY);
  }
};
$("zoom-in").onclick = () => zoomTo(zoom * ZOOM_STEP);
$("zoom-out").onclick = () => zoomTo(zoom / ZOOM_STEP);
$("zoom-fit").onclick = () => fit();
$("search").oninput = search;
$("search").onkeydown = (event) => event.key === "Enter" && goToHit(event.shiftKey ? -1 : 1);
document.onkeydown = (event) => {
  if (event.key === "Escape" && selected) select(null);
  if (event.key === "/" && event.target !== $("search")) {
    event.preventDefault();
    $("search").select();
  }
};

rows.forEach(addRow);
folds.forEach(showFold);
listSetbacks();
// The most repeated layer of each stack is what a reader came for.
const stackOf = (row) => row.layer.replace(/[^.]*$/, "");
const opened = new Set();
for (const { rows: [row] } of [...folds].sort((a, b) => b.rows.length - a.rows.length)) {
  if (rows.some((other) => other.layer) && (!row.layer || opened.has(stackOf(row)))) continue;
  opened.add(stackOf(row));
  row.element.open = true;
  draw(row);
}
fit(0.5);

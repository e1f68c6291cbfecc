"use strict";
const body = document.querySelector("#units tbody");
const headers = [...document.querySelectorAll("#units th")];
const [filter, mode, count] = ["filter", "mode", "count"].map((id) => document.getElementById(id));
const units = [...body.rows].map((row) => ({
  row,
  text: [...row.cells].filter((cell) => !cell.matches(".number")).map((cell) => cell.textContent).join(" ").toLowerCase(),
}));
const byWords = new Intl.Collator(undefined, { numeric: true }).compare;
let ordered = units;

function show() {
  const words = filter.value.toLowerCase().split(/\s+/);
  const shown = ordered.filter(
    ({ row, text }) => (!mode.value || row.dataset.mode === mode.value) && words.every((word) => text.includes(word)),
  );
  body.replaceChildren(); // moving rows one by one inside the document is far slower
  const rows = document.createDocumentFragment();
  for (const { row } of shown) rows.append(row);
  body.append(rows);
  count.value = shown.length < units.length ? `${shown.length} of ${units.length}` : "";
}

function sortBy(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of headers) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const isNumber = header.matches(".number");
  const keyed = units.map((unit) => {
    const cell = unit.row.cells[header.cellIndex];
    return { unit, key: isNumber ? cell.dataset.value : cell.textContent };
  });
  // Empty cells go last in both directions.
  keyed.sort((a, b) => !a.key - !b.key || sign * (isNumber ? a.key - b.key : byWords(a.key, b.key)));
  ordered = keyed.map(({ unit }) => unit);
  show();
}

function reveal(position) {
  filter.value = mode.value = "";
  show();
  units.forEach(({ row }, index) => row.classList.toggle("found", index + 1 === position));
  units[position - 1].row.scrollIntoView({ block: "center" });
}

filter.addEventListener("input", show);
mode.addEventListener("change", show);
for (const header of headers) header.addEventListener("click", () => sortBy(header));
document.getElementById("error")?.addEventListener("click", ({ target }) => {
  if (target.dataset.position) reveal(Number(target.dataset.position));
});
document.getElementById("copy")?.addEventListener("click", ({ target }) => {
  getSelection().selectAllChildren(document.getElementById("recipe"));
  // navigator.clipboard is refused inside a notebook's frame.
  if (document.execCommand("copy")) target.textContent = "Copied";
});

// Gives each cell its column's heading, which the stylesheet shows where a phone stacks the cells.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  for (const table of document.querySelectorAll("#result_list, .rl-stacks table")) {
    const headings = [...table.rows[0].cells].map((cell) => (cell.querySelector(".text") ?? cell).textContent.trim());
    for (const cell of table.querySelectorAll("tbody td:not([colspan], .action-checkbox, :empty)")) {
      cell.dataset.heading = headings[cell.cellIndex];
    }
  }
});

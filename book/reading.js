// What mdBook's pages lack for a phone or a keyboard. theme.css styles the classes that are set here.
(() => {
    "use strict";

    const main = document.querySelector("main");

    // Tables: find the column with the most text, by the mean number of characters in its cells.
    const PHRASES = 20;
    const SENTENCES = 40;
    const FULL_ROW = 55; // a little more than a phone has room for in a line
    for (const table of main.querySelectorAll("table")) {
        const [header, ...rows] = [...table.rows].map((row) => [...row.cells]);
        if (!rows.length || rows.some((row) => row.length !== header.length)) continue;
        const lengths = header.map(
            (_, i) => rows.reduce((sum, row) => sum + row[i].textContent.length, 0) / rows.length,
        );
        const longest = Math.max(...lengths);
        const column = lengths.indexOf(longest);
        if (longest < PHRASES) continue;
        for (const row of rows) row[column].classList.add("text-column");

        // A table of figures, whose text only names each row, is better compared down its columns.
        const [first, ...rest] = lengths;
        const total = lengths.reduce((a, b) => a + b);
        const isCrowded = first >= PHRASES || longest >= SENTENCES || total >= FULL_ROW;
        if (Math.max(...rest) < PHRASES || !isCrowded) continue;
        table.classList.add("cards");
        for (const row of rows) {
            row.forEach((cell, i) => (cell.dataset.heading = header[i].textContent));
        }
    }

    // Printed output that is lined up with spaces must not wrap, unless it quotes some text.
    for (const output of main.querySelectorAll(".output pre")) {
        const text = output.textContent;
        const linedUp = text.includes("\n") && /  \S/.test(text) && !/['"]/.test(text);
        output.classList.toggle("columns", linedUp);
    }

    // mdBook turns the page at any left or right arrow key. A control or a wide cell comes first.
    const CONTROLS = "input, select, textarea, button, [role=slider], [contenteditable]";
    const scrolls = (element) =>
        element.scrollWidth > element.clientWidth &&
        ["auto", "scroll"].includes(getComputedStyle(element).overflowX);
    main.addEventListener("keydown", (event) => {
        if (event.key !== "ArrowLeft" && event.key !== "ArrowRight") return;
        const path = event.composedPath();
        const inside = path.slice(0, path.indexOf(main));
        if (inside.some((each) => each.matches?.(CONTROLS) || scrolls(each))) event.stopPropagation();
    });

    // A click gives any cell the focus. The Tab key stops only at those that scroll.
    const watcher = new ResizeObserver((changes) => {
        for (const { target } of changes) target.tabIndex = scrolls(target) ? 0 : -1;
    });
    for (const cell of main.querySelectorAll("pre > code, .output, .table-wrapper, .formula")) {
        watcher.observe(cell);
    }

    // On a phone the sidebar covers the page. A link to a heading loads no new page to close it.
    const sidebarIsOpen = document.getElementById("mdbook-sidebar-toggle-anchor");
    document.addEventListener("click", ({ target }) => {
        const covers = sidebarIsOpen.checked && matchMedia("(max-width: 620px)").matches;
        if (covers && target.closest("#mdbook-sidebar a[href], #mdbook-content")) {
            sidebarIsOpen.click();
        }
    });
})();

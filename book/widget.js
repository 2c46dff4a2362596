// Show the stored picture that a widget's controls select. book/widget.py writes the markup.
"use strict";

for (const widget of document.querySelectorAll(".widget")) {
    const states = JSON.parse(widget.dataset.states);
    const menu = widget.querySelector("select");
    const slider = widget.querySelector("input");
    const preset = () => states.presets[menu ? menu.selectedIndex : 0];

    const show = () => {
        const picture = states.pictures[preset().pictures[slider.value]];
        widget.querySelector("img").src = `data:image/webp;base64,${picture}`;
        widget.querySelector("output").textContent = states.labels[slider.value];
        slider.setAttribute("aria-valuetext", states.labels[slider.value]);
        const settings = preset().settings.map(([name, value]) => {
            const setting = document.createElement("span");
            setting.append(`${name}: `);
            setting.appendChild(document.createElement("code")).textContent = value;
            return setting;
        });
        widget.querySelector(".settings").replaceChildren(...settings);
    };

    menu?.addEventListener("change", () => {
        slider.value = preset().start ?? slider.value;
        show();
    });
    slider.addEventListener("input", show);
    // Going back to the page, a browser restores the controls and fires no event for them.
    window.addEventListener("pageshow", show);

    slider.value = states.start;
    show();
    widget.querySelector(".controls").hidden = false;
}

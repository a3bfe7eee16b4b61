// Which layers sit where: a lane for each device, and a cell for each layer. A cell is the same
// element for as long as its model is shown, so it slides to its new lane when a device fails.

import { byId, fill, make, withAttributes, withVariables } from "./dom.js";
import { bytes, count, number } from "./wording.js";

/** By the model's name. */
const charts = new Map();

class Chart {
  caption = make("figcaption");
  lanes = make("div.lanes");
  cells = make("div.cells");
  picture = withAttributes(make("div.picture", this.lanes, this.cells), { role: "img" });
  notes = make("div");
  element = make("figure", this.caption, this.picture, this.notes);

  show(model, devices, reasons) {
    const layers = model.stages.flatMap(({ device, layers, cpu_experts = 0 }) =>
      Array.from({ length: layers }, (_, index) => ({ device, isShared: index < cpu_experts })),
    );
    const facts = `${bytes(model.weights)} of weights, context of ${number(model.context)}`;
    fill(this.caption, make("strong", model.name), make("span.quiet", facts));
    fill(this.lanes, devices.map(({ id, state }) => {
      const held = layers.filter(({ device }) => device === id).length;
      return make(`div.lane.${state}`, make("code", id), make("span.track"), make("span.held", held ? number(held) : "–"));
    }));

    while (this.cells.children.length > layers.length) this.cells.lastChild.remove();
    withVariables(this.cells, { layers: layers.length });
    layers.forEach(({ device, isShared }, layer) => {
      const cell = this.cells.children[layer] ?? this.cells.appendChild(make("i"));
      cell.dataset.device = device;
      cell.classList.toggle("shared", isShared);
      withVariables(cell, { layer, lane: devices.findIndex(({ id }) => id === device) });
    });

    const places = model.stages.map((stage) => `${count(stage.layers, "layer")} on ${stage.device}`);
    this.picture.setAttribute("aria-label", places.join(", ") || "No device holds its layers");
    const experts = model.stages
      .filter((stage) => stage.cpu_experts)
      .map((stage) => `The CPU runs the experts of ${count(stage.cpu_experts, "layer")} of ${stage.device}.`);
    // The reasons are at the top of the page, and a note may quote them whole.
    const notes = (model.notes ?? []).map((note) => reasons.reduce((rest, it) => rest.replace(it, ""), note).trim());
    fill(this.notes, [...experts, ...notes].map((note) => note && make("p.note", note)));
  }
}

export function showLayers({ models, devices, reasons }) {
  for (const [name, chart] of charts) {
    if (models.some((model) => model.name === name)) continue;
    chart.element.remove();
    charts.delete(name);
  }
  for (const model of models) {
    if (!charts.has(model.name)) {
      charts.set(model.name, new Chart());
      byId("layers").append(charts.get(model.name).element);
    }
    charts.get(model.name).show(model, devices, reasons);
  }
  byId("no-layers").hidden = models.length > 0;
}

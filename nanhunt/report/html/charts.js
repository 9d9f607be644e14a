// Draws what `charts.py` and `heat_map.py` describe.
(() => {
  "use strict";
  const plots = JSON.parse(document.getElementById("plots").textContent);
  const BAD = "#c2202c";
  const COLOURS = ["#2563b0", "#e07b1a"];
  const ORIGINAL = "#aab1bd";
  const MARKS = {
    onset: { colour: "#d98a00", dash: "solid" },
    return: { colour: "#7c4dbe", dash: "dash" },
    failure: { colour: BAD, dash: "solid" },
    guard: { colour: "#0e8c96", dash: "dot" },
    checkpoint: { colour: "#9aa3b2", dash: "dot" },
  };
  const CONFIG = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };
  const BUCKETS = 400;
  const FEW_POINTS = 90;

  // Plotly reads a subset of HTML in its labels.
  const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

  function element(parent, tag, className = "", text = "") {
    return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
  }

  function layout(height, more) {
    return {
      height,
      margin: { l: 46, r: 8, t: 6, b: 24 },
      font: { family: "system-ui, sans-serif", size: 11, color: "#5d6778" },
      showlegend: false,
      ...more,
      xaxis: { zeroline: false, gridcolor: "#eef0f4", exponentformat: "none", hoverformat: "d", ...more.xaxis },
    };
  }

  // The points in view: of each bucket the lowest and the highest, so that no spike is lost.
  function visible({ x, y }, [from, to]) {
    const first = Math.max(x.findLastIndex((step) => step <= from), 0);
    const beyond = x.findIndex((step) => step >= to);
    const end = beyond < 0 ? x.length : beyond + 1;
    const size = Math.ceil((end - first) / BUCKETS);
    const kept = new Set(end > first ? [first, end - 1] : []);
    for (let start = first; start < end; start += size) {
      let low = start, high = start;
      for (let at = start; at < Math.min(start + size, end); at++) {
        if (y[at] < y[low]) low = at;
        if (y[at] > y[high]) high = at;
      }
      kept.add(low).add(high);
    }
    const order = [...kept].sort((a, b) => a - b);
    return { x: order.map((at) => x[at]), y: order.map((at) => y[at]) };
  }

  function markShapes(marks, [from, to]) {
    return marks.flatMap(({ kind, steps }) => {
      const inView = steps.filter((step) => step >= from && step <= to);
      const stride = Math.ceil(inView.length / 40);
      return inView.filter((_, at) => at % stride === 0).map((step) => ({
        type: "line", name: kind, x0: step, x1: step, yref: "paper", y0: 0,
        y1: kind === "checkpoint" ? 0.1 : 1, layer: "above",
        line: { color: MARKS[kind].colour, dash: MARKS[kind].dash, width: kind === "checkpoint" ? 2 : 1.5 },
      }));
    });
  }

  // Axis values are logarithms on a log scale.
  function verticalRange(panel, lines, [from, to]) {
    const inView = lines.flatMap(({ x, y }) => y.filter((_, at) => x[at] >= from && x[at] <= to));
    const shown = inView.length ? inView : lines.flatMap(({ y }) => y);
    const values = panel.log ? shown.filter((value) => value > 0).map(Math.log10) : shown;
    if (!values.length) return panel.limit ? [0, Math.log10(panel.limit.value) * 1.2] : [0, 1];
    const low = Math.min(...values);
    let high = Math.max(...values);
    const ceiling = panel.ceiling && (panel.log ? Math.log10(panel.ceiling) : panel.ceiling);
    if (ceiling !== null && ceiling > low) high = Math.min(high, ceiling);
    const failsInView = panel.lines.some(({ lost }) => lost.x.some((step) => step >= from && step <= to));
    if (panel.limit && panel.log && failsInView) high = Math.max(high, Math.log10(panel.limit.value));
    const margin = (high - low) * 0.06 || 0.3;
    return [low - margin, high + 3 * margin];
  }

  // Plotly's own ticks on a log axis crowd each other in a chart this low.
  function logTicks(low, high) {
    const span = high - low;
    const powers = Array.from({ length: Math.ceil(span) + 2 }, (_, at) => Math.floor(low) + at);
    const tickvals = (span < 0.7
      ? [0.1, 0.35, 0.6, 0.85].map((share) => Number((10 ** (low + share * span)).toPrecision(span < 0.1 ? 4 : 2)))
      : powers.filter((power) => power % Math.ceil(span / 5) === 0)
        .flatMap((power) => (span < 2.5 ? [1, 3] : [1]).map((digit) => Number(`${digit}e${power}`))));
    const label = (value) => (value < 1e-3 || value >= 1e4 ? value.toExponential().replace("+", "") : String(value));
    return { tickvals, ticktext: tickvals.map(label) };
  }

  function drawPanel(target, panel, data, range, height) {
    const lines = panel.lines.map((line) => visible(line, range));
    const [low, high] = verticalRange(panel, lines, range);
    const traces = panel.lines.flatMap((line, at) => {
      const original = panel.compared && at === 0;
      const colour = original ? ORIGINAL : COLOURS[panel.compared ? 0 : at];
      const name = plain(line.name);
      const lost = visible(line.lost, range);
      return [{
        ...lines[at], name, meta: [name], line: { color: colour, width: original ? 3 : 1.5 },
        mode: lines[at].x.length <= FEW_POINTS && !panel.compared ? "lines+markers" : "lines", marker: { size: 4 },
        hovertemplate: `${data.unit} %{x}<br>%{meta[0]}: %{y:.4~g}<extra></extra>`,
      }, {
        // In a band of their own along the top, where no scale could put them.
        x: lost.x, y: lost.x.map(() => 0.955), yaxis: "y2",
        text: lost.y.map((code) => ["NaN", "Inf", "-Inf"][code]), name: "NaN or Inf", meta: [name],
        mode: "markers",
        marker: { symbol: lost.y.map((code) => (code ? "triangle-up" : "x")), size: 7, color: original ? ORIGINAL : BAD },
        hovertemplate: `${data.unit} %{x}<br>%{meta[0]}: %{text}<extra></extra>`,
      }];
    });
    const shapes = markShapes(data.marks, range);
    const annotations = [];
    if (panel.limit && panel.log) {
      const { value, label } = panel.limit;
      shapes.push({ type: "line", name: "limit", xref: "paper", x0: 0, x1: 1, y0: value, y1: value, line: { color: BAD, dash: "dot", width: 1 } });
      annotations.push({ text: plain(label), xref: "paper", x: 0, xanchor: "left", y: Math.log10(value), yanchor: "top", showarrow: false, font: { color: BAD } });
    }
    return Plotly.react(target, traces, layout(height, {
      shapes, annotations, hovermode: "closest", hoverdistance: 60,
      xaxis: { range: [...range] },
      yaxis: {
        type: panel.log ? "log" : "linear", range: [low, high], fixedrange: true, gridcolor: "#eef0f4", zeroline: false,
        showticklabels: Boolean(panel.limit) || lines.some(({ y }) => y.length),
        ...(panel.log ? logTicks(low, high) : { exponentformat: "e", nticks: 5 }),
      },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    }), CONFIG);
  }

  function drawCurves(root, data) {
    const toolbar = element(root, "div", "toolbar");
    const grid = element(root, "div", "panels");
    const targets = data.panels.map((panel) => {
      const figure = element(grid, "figure", panel.tone);
      element(element(figure, "figcaption", "", panel.title), "small", "", panel.note);
      return element(figure, "div", "chart");
    });
    const padded = ([from, to]) => [from - (to - from || 20) / 80, to + (to - from || 20) / 80];
    const show = (range) => Promise.all(targets.map((target, at) => drawPanel(target, data.panels[at], data, range, data.height)));
    for (const [label, range] of data.views) {
      element(toolbar, "button", "", label).onclick = () => show(padded(range));
    }
    for (const { kind, label } of data.marks) {
      const { colour, dash } = MARKS[kind];
      const style = { solid: "solid", dash: "dashed", dot: "dotted" }[dash];
      element(toolbar, "span", "key", label).style.cssText = `--colour: ${colour}; --dash: ${style}`;
    }
    if (data.panels.some((panel) => panel.lines.some(({ lost }) => lost.x.length))) {
      element(toolbar, "span", "", "\u2716 NaN  \u25b2 Inf").style.color = BAD;
    }
    const whole = padded(data.views[0][1]);
    return show(whole).then(() => targets.forEach((target) => {
      target.on("plotly_doubleclick", () => show(whole));
      target.on("plotly_relayout", (change) => {
        if (Object.keys(change).some((key) => key.startsWith("xaxis."))) {
          show(change["xaxis.autorange"] ? whole : [...target.layout.xaxis.range]);
        }
      });
    }));
  }

  function drawHeatMap(root, data) {
    const columns = data.columns.map((_, at) => at);
    const rows = data.rows.map((_, at) => at);
    const text = data.cells.map((cells, row) => cells.map((cell, column) =>
      `${plain(data.rows[row])}<br>${data.unit} ${plain(data.columns[column])}: ${cell}`));
    const common = { type: "heatmap", x: columns, y: rows, text, hoverinfo: "text", hoverongaps: false };
    const ticks = columns.filter((at) => at % Math.ceil(columns.length / 24) === 0);
    const powers = [0, 1, 2, 3, 4, 5, 6].filter((power) => power <= data.top);
    const traces = [{
      ...common, z: data.heights, zmin: 0, zmax: data.top,
      colorscale: [[0, "#f1f4f8"], [0.15, "#fdeeb5"], [0.45, "#f9a543"], [0.75, "#dd3d2d"], [1, "#8c0d25"]],
      colorbar: { thickness: 12, outlinewidth: 0, tickvals: powers, ticktext: powers.map((power) => `\u00d7${(10 ** power).toLocaleString("en")}`) },
    }, { ...common, z: data.lost, zmin: 0, zmax: 1, colorscale: [[0, "#1c2330"], [1, "#1c2330"]], showscale: false }];
    const shorten = (name) => (name.length > 48 ? `\u2026${name.slice(-47)}` : name);
    return Plotly.newPlot(root, traces, layout(70 + rows.length * (rows.length > 24 ? 13 : 22), {
      margin: { l: 54, r: 10, t: 6, b: 44 },
      shapes: markShapes(data.marks, [-1, columns.length]),
      xaxis: { title: { text: data.unit }, tickvals: ticks, ticktext: ticks.map((at) => plain(shorten(data.columns[at]))), showgrid: false, automargin: true },
      yaxis: { tickvals: rows, ticktext: data.rows.map((name) => plain(shorten(name))), autorange: "reversed", automargin: true, showgrid: false, zeroline: false },
    }), { ...CONFIG, doubleClick: "reset" });
  }

  // One group at a time, so that the verdict can be read meanwhile.
  (async () => {
    for (const [name, data] of Object.entries(plots)) {
      await new Promise((resolve) => { setTimeout(resolve); });
      await (data.panels ? drawCurves : drawHeatMap)(document.getElementById(name), data);
    }
    document.body.dataset.drawn = "yes";
  })();
})();

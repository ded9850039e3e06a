"""The page's style sheet. Its policy allows this and no other, so no element has a `style`."""

STYLE = """
:root {
  color-scheme: light dark;
  --paper: #fff; --panel: #f4f5f7; --ink: #1c2128; --quiet: #59636e; --rule: #d8dce1;
  --bad: #c62828; --good: #1a7f37;
  --cjk: "PingFang SC", "Microsoft YaHei", "Noto Sans CJK SC";
}
@media screen and (prefers-color-scheme: dark) {
  :root {
    --paper: #14171c; --panel: #1f242b; --ink: #e4e8ed; --quiet: #9aa4b0; --rule: #353c45;
    --bad: #ff7b72; --good: #56d364;
  }
}
body {
  margin: 0; background: var(--paper); color: var(--ink);
  font: 15px/1.5 system-ui, var(--cjk), sans-serif; overflow-wrap: anywhere;
}
main { max-width: 54rem; margin: 0 auto; padding: 1.5rem 1rem 2rem; }
h1 { font-size: 1.45rem; line-height: 1.3; margin: .5rem 0; }
h2 { font-size: 1.1rem; margin: 0 0 .5rem; }
h3 { font-size: 1rem; margin: .75rem 0 .25rem; }
p, ul { margin: .4rem 0; }
section, footer { margin-top: 1.25rem; padding-top: 1rem; border-top: 1px solid var(--rule); }
footer, dt, .quiet, .time, .badges { color: var(--quiet); }
code, pre, .stack, .figures {
  font: 13px/1.6 ui-monospace, "DejaVu Sans Mono", monospace, var(--cjk);
}
pre, .figures { white-space: pre-wrap; }
pre, .stack, .advice { background: var(--panel); border-radius: 6px; padding: .7rem 1rem; }
pre, .stack { margin: .4rem 0; }

header { --state: var(--quiet); }
header.bad { --state: var(--bad); }
header.good { --state: var(--good); }
.badges { display: flex; flex-wrap: wrap; gap: .25rem .75rem; align-items: baseline; }
.badge {
  color: var(--state); border: 1px solid; border-radius: 1rem; padding: 0 .7rem; font-weight: 600;
}
.advice { margin-top: 1rem; border-left: 4px solid var(--good); }
dl { display: grid; grid-template-columns: 6rem minmax(0, 1fr); gap: .3rem .75rem; margin: 0; }
dd { margin: 0; }
table { border-collapse: collapse; width: 100%; }
td { padding: .3rem .5rem; vertical-align: top; }
.time { white-space: nowrap; width: 1%; font-variant-numeric: tabular-nums; }
.root { background: var(--panel); }
.root .time { color: var(--bad); }
.stack { list-style: none; }
.stack li { padding-left: 2ch; text-indent: -2ch; }
.own { font-weight: 700; }
summary { cursor: pointer; }

figure { margin: 0 0 .75rem; break-inside: avoid; }
svg { display: block; width: 100%; }
svg text { font-size: 12px; fill: var(--quiet); }
@media (max-width: 36rem) { svg text { font-size: 17px; } }
svg .limit-name { fill: var(--ink); stroke: var(--paper); stroke-width: 3; paint-order: stroke; }
.grid { stroke: var(--rule); }
.mark { stroke: var(--quiet); stroke-dasharray: 2 3; }
.limit { stroke: var(--bad); stroke-width: 1.5; stroke-dasharray: 8 4; }
polyline {
  fill: none; stroke: var(--line); stroke-width: 1.5; stroke-linejoin: round; stroke-linecap: round;
}
polyline.culprit { stroke-width: 3; }
polyline.total { stroke-width: 2; }
polyline.everything { stroke-dasharray: 1 4; stroke-width: 2; }
polygon { fill: var(--line); }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.25rem; list-style: none; padding: 0; }
.legend li::before {
  content: ""; display: inline-block; width: 1.2rem; margin-right: .4rem; vertical-align: middle;
  border-top: 3px solid var(--line);
}
.legend .culprit { font-weight: 700; }
.legend .everything::before { border-top-style: dotted; }
.legend .band::before { border-top-width: 10px; }
.legend .beyond::before { content: none; }
.culprit { --line: var(--bad); }
.total { --line: var(--ink); }
.everything { --line: var(--quiet); }
.band { --line: #8895a755; }
.colour-0 { --line: #3b82f6; }
.colour-1 { --line: #d99100; }
.colour-2 { --line: #12a372; }
.colour-3 { --line: #a371f7; }
.colour-4 { --line: #22b0c8; }
.colour-5 { --line: #8fa31e; }
.colour-6 { --line: #cc79a7; }
.colour-7 { --line: #a1795a; }
"""

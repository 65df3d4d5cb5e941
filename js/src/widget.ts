/** Joins the dashboard to the anywidget model of nbmonitor/view/widget.py. */

import type { RenderProps } from "@anywidget/types";
import { dashboard } from "./dashboard";
import { Kernel, type Reply } from "./data/kernel";
import { FRAMES, type FrameName, Run } from "./data/run";
import { mount } from "./ui/mount";

interface Options {
  viewId: string;
  /** Whether the kernel has a file to answer queries from. */
  answers: boolean;
  /** Whether the view must ask for news, because another process writes the run. */
  polls: boolean;
}

type Traits = { _options: Options } & Record<`_${FrameName}`, ArrayBufferView | null>;

const POLL_MILLISECONDS = 1000;
// A run that has ended may be continued, but seldom is.
const POLLS_SKIPPED_AFTER_END = 5;

export function showWidget({ model, el }: Pick<RenderProps<Traits>, "model" | "el">): () => void {
  const options = model.get("_options");
  const run = new Run();
  run.live = true;
  const held = new Map<string, ArrayBufferView>();
  // Every trait of a message is set before the first event, so the base and its tail come as one.
  const receive = () => {
    const changed = new Map<string, ArrayBufferView>();
    for (const name of FRAMES) {
      const frame = model.get(`_${name}`);
      if (!frame || frame === held.get(name)) continue;
      held.set(name, frame);
      changed.set(name, frame);
    }
    run.receive(changed);
  };
  receive();
  if (options.answers) {
    run.kernel = new Kernel(
      (message) => model.send(message),
      () => mounted.refresh(),
    );
  }
  el.style.width = "100%";
  const mounted = mount(el, dashboard(run, options.viewId));

  const onChange = () => {
    receive();
    mounted.refresh();
  };
  const onReply = (reply: Reply, buffers?: DataView[]) => run.kernel?.receive(reply, buffers?.[0]);
  for (const name of FRAMES) model.on(`change:_${name}`, onChange);
  model.on("msg:custom", onReply);

  let ticks = 0;
  const poll = () => {
    const resting = run.summary.status !== "running" && ticks % POLLS_SKIPPED_AFTER_END > 0;
    ticks++;
    if (resting || document.hidden || !el.offsetWidth) return;
    run.kernel?.ask({ about: "news" }, ticks, () => undefined);
  };
  const timer = options.polls ? setInterval(poll, POLL_MILLISECONDS) : undefined;

  return () => {
    clearInterval(timer);
    for (const name of FRAMES) model.off(`change:_${name}`, onChange);
    model.off("msg:custom", onReply);
    mounted.remove();
  };
}

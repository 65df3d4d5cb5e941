/** The anywidget model of nbmonitor/view/widget.py, as a transport. */

import type { AnyModel } from "@anywidget/types";
import type { Reply } from "../data/kernel";
import { FRAMES } from "../data/run";
import type { Transport } from "./transport";

interface Options {
  viewId: string;
  /** Whether the kernel has a file to answer queries from. */
  answers: boolean;
  polls: boolean;
}

const NAMES = [...FRAMES, "pulse"] as const;

export type Traits = { _options: Options } & Record<
  `_${(typeof NAMES)[number]}`,
  ArrayBufferView | null
>;

type StatusListener = (kernel: unknown, status: string) => void;

/** JupyterLab's. Other hosts do not say what becomes of the kernel. */
interface Manager {
  kernel?: { statusChanged?: Record<"connect" | "disconnect", (it: StatusListener) => void> };
}

export const DEATHS = ["restarting", "autorestarting", "dead"];

export function modelTransport(model: AnyModel<Traits>): Transport {
  const { answers, polls } = model.get("_options");
  const open: Transport["open"] = (receiver) => {
    const held = new Map<string, ArrayBufferView>();
    const read = () => {
      const changed = new Map<string, ArrayBufferView>();
      for (const name of NAMES) {
        const frame = model.get(`_${name}`);
        if (!frame || frame === held.get(name)) continue;
        held.set(name, frame);
        changed.set(name, frame);
      }
      receiver.message(changed);
    };
    // A host may tell of one trait before it has set the message's others.
    const onPulse = () => queueMicrotask(read);
    const onReply = (reply: Reply, buffers?: DataView[]) => receiver.reply(reply, buffers?.[0]);
    // A kernel that only reads the file says nothing about the run by dying.
    const onStatus: StatusListener = (_, to) => DEATHS.includes(to) && !polls && receiver.died();
    const statuses = (model.widget_manager as Manager | undefined)?.kernel?.statusChanged;
    read();
    model.on("change:_pulse", onPulse);
    model.on("msg:custom", onReply);
    statuses?.connect(onStatus);
    return () => {
      model.off("change:_pulse", onPulse);
      model.off("msg:custom", onReply);
      statuses?.disconnect(onStatus);
    };
  };
  return { open, polls, send: answers ? (question) => model.send(question) : undefined };
}

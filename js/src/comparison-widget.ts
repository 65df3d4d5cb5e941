/** Shows the widget of nbmonitor/view/comparison_widget.py. */

import type { RenderProps } from "@anywidget/types";
import type { Reply } from "./data/kernel";
import { LiveComparison } from "./live-comparison";
import { noteWidget } from "./standby";
import type { Question, Transport } from "./transports/transport";
import { decode } from "./wire";

type Props = Pick<RenderProps<{ _view_id: string; _state: DataView }>, "model" | "el">;

// Each question keeps a kernel busy for a moment, and waits behind a long cell with all the others.
const POLL_MILLISECONDS = { running: 900, ended: 2900, unanswered: 30_000 };

export function showComparison({ model, el }: Props): () => void {
  const viewId = model.get("_view_id");
  el.style.width = "100%";
  noteWidget(viewId);
  let [askedAt, isWaiting] = [0, false];
  const open: Transport["open"] = (receiver) => {
    const onMessage = (reply: Reply & { news?: true }, [frame]: DataView[] = []) => {
      if (!reply.news) return receiver.reply(reply, frame);
      isWaiting = false;
      if (frame) receiver.message(decode(frame).arrays);
    };
    const state = model.get("_state");
    if (state.byteLength) queueMicrotask(() => receiver.message(decode(state).arrays));
    model.on("msg:custom", onMessage);
    return () => model.off("msg:custom", onMessage);
  };
  const send = (question: Question) => {
    if ("news" in question) {
      const pace = isWaiting ? "unanswered" : live.isActive ? "running" : "ended";
      if (!el.offsetWidth || Date.now() - askedAt < POLL_MILLISECONDS[pace]) return;
      [askedAt, isWaiting] = [Date.now(), true];
    }
    model.send(question);
  };
  const live = new LiveComparison(el, { open, send }, () => live.draw(), { viewId });
  return () => live.remove();
}

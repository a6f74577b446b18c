// What went wrong, and what to do about it.

/** For each kind: what happened, and then what to do. */
export const WORDING = {
  blank: ["“{field}” is empty.", "Type or paste some text there."],
  no_file: ["No file is chosen.", "Choose one, or drop it on the box."],
  one_file: ["One picture has nothing to be compared with.", "Choose two or more together."],
  no_mask: ["The text has no [MASK].", "Put [MASK] where the model should guess a word."],
  too_long: ["This is more text than the model can read at once.", "Shorten it, and try again."],
  full: [
    "The conversation has grown past what the model can read.",
    "Start a new one. Your message stays in the box.",
  ],
  too_large: ["This is more than the server takes in one request.", "Send a smaller file or a shorter text."],
  refused: ["The model cannot use this input.", "Change it, and try again."],
  unreachable: [
    "The server does not answer.",
    "Check that it is running and that you are online, then try again.",
  ],
  broken: [
    "The answer broke off, and what had arrived is kept.",
    "Check that the server is running, then send another message.",
  ],
  changed: ["The server now runs another model, {name}.", "Switch to it. What you typed stays."],
  restarted: [
    "The server was restarted after it gave this result.",
    "Attention comes back with your next result.",
  ],
  busy: ["The server is busy with other requests.", "Wait a moment, and try again."],
  forbidden: [
    "The server refuses calls from this address.",
    "Open the page at the server's own address, or check the proxy in front of it.",
  ],
  key: ["That key is not right.", "Check it against the server's --api-key, and enter it again."],
  page: ["A part of this page could not be loaded.", "Check that you are online, then reload it."],
  load: [
    "The model could not be loaded.",
    "Check that you are online and that the folder is whole, then try again.",
  ],
  fault: [
    "Something went wrong while the model was running.",
    "Try again. If it fails again, tell whoever runs this page.",
  ],
};

/** The `detail` is the back end's own account, if it has one. The `values` go into the wording. */
export class Failure extends Error {
  constructor(kind, detail = "", values = {}) {
    super(detail);
    Object.assign(this, { name: "Failure", kind, values });
  }
}

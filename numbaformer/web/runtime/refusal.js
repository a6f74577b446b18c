/** An error of one of the kinds that the page can explain: "too_long", "refused" or "load". */
export class Refusal extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

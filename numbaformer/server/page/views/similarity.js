import { ranking } from "./ranking.js";

export const about = "Puts passages in order, by how close they are in meaning to what you look for.";

export const build = (model) =>
  ranking(model, {
    query: "Query",
    meaning:
      "Similarity: the higher, the closer in meaning. Compare the scores with each other, since they are not probabilities.",
    spell: (score) => score.toFixed(2),
  });

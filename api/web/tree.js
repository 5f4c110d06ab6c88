// A chat's turns form a tree, in which each names its parent. A deleted turn stays as a link between the others.

export class Tree {
  #turns;
  #children = new Map(); // oldest first, by the id of the nearest ancestor that is not deleted

  constructor(turns) {
    this.#turns = new Map(turns.map((turn) => [turn.id, turn]));
    for (const turn of turns.filter((turn) => !turn.isDeleted).sort((a, b) => a.createdAt - b.createdAt)) {
      const parent = this.parentOf(turn);
      this.#children.set(parent, [...this.childrenOf(parent), turn]);
    }
  }

  #kept(id) {
    while (this.#turns.get(id)?.isDeleted) id = this.#turns.get(id).parent;
    return this.#turns.has(id) ? id : "";
  }

  parentOf = (turn) => this.#kept(turn.parent);
  childrenOf = (id) => this.#children.get(id) ?? [];
  branchesOf = (turn) => this.childrenOf(this.parentOf(turn));

  /** Returns the turns from the first to the given one. */
  pathTo(id) {
    const path = [];
    for (id = this.#kept(id); id; id = this.parentOf(path.at(-1))) path.push(this.#turns.get(id));
    return path.reverse();
  }

  /** Like `pathTo`, but it goes on along the newest branches. */
  pathThrough(id) {
    const path = this.pathTo(id);
    for (let next; (next = this.childrenOf(path.at(-1)?.id ?? "").at(-1));) path.push(next);
    return path;
  }

  /** Returns all turns that are not deleted, each after its parent. */
  all() {
    const turns = [...this.childrenOf("")];
    for (const turn of turns) turns.push(...this.childrenOf(turn.id));
    return turns;
  }
}

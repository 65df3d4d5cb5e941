/** Where a view's data comes from, and so how far its status can be believed. */

export interface Source {
  /** For a copy, which never changes: when it was made, as a Unix time. */
  made?: number;
  /** The run's file, for whoever wants more than the view has. */
  path?: string | null;
  /** The seconds since the last message, once they are more than a running publisher leaves. */
  silence?: number;
  /** Whether the process that published is known to have died. */
  isDead?: boolean;
  problem?: string | null;
}

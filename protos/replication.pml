/* The protocol of replication.proto for one partition, as a model for the checker Spin.
 * tests/replication/test_model.py runs it, whole and with each safeguard taken out.
 *
 * Any step may come at any time, so every timeout, pause and lost message is covered: a server
 * suspects whom it likes. Two clients push once each, to whoever takes itself for the primary, until
 * they are answered. A move is a copy, an election and a removal, and needs no steps of its own.
 *
 * It must hold that what was acknowledged is a prefix of the log of every primary that then
 * acknowledges a push or answers a pull.
 */
#ifndef TERMS
#define TERMS 3
#endif
#ifndef FAULTS
#define FAULTS 1
#endif
#ifndef COPIES
#define COPIES 1
#endif

#define N 3
#define NOBODY 3
#define BIT(i) (1 << (i))
#define HAS(set, i) (((set) >> (i)) & 1)

/* A log has its first push in its two lowest bits, and its second in the next two. */
#define LENGTH(log) ((log) == 0 -> 0 : ((log) < 4 -> 1 : 2))
#define CUT(log, length) ((log) & ((1 << 2 * (length)) - 1))
#define IS_PREFIX(short, long) (CUT(long, LENGTH(short)) == (short))
#define HOLDS(log, push) (((log) & 3) == (push) || ((log) >> 2) == (push))

/* The record in etcd. A compare-and-swap succeeds only for those in `current`, who have read it
 * since it last changed. */
byte term = 1, primary = 0, in_sync = 7, current = 1;
bool electing;
byte named = 7;     /* those whose present copy, if they are in sync, is the one that it names */
bool same_process = true;  /* the primary has not restarted since it was elected */

typedef Server {
  byte term = 1;
  byte log;
  bool has_copy = true;
  bool may_lack_tail;
  byte follows = NOBODY;
  byte promised;  /* the primaries whose lease it has renewed lately */
  /* As a primary. */
  bool leads;
  bool is_open;  /* its backups have all that it began the term with */
  byte awaited;
  byte attached;
  byte acked[N];  /* a length plus one, or 0 before the first answer */
}
Server s[N];

/* The election that is being finished. Those that lose their compare-and-swap leave only fences. */
byte answered, sound, reported[N];
byte unchanged;  /* those who have answered, and not restarted since */
bool leases_are_over;

byte acknowledged, faults, copies;

#define HAS_ALL(i, j) (!HAS(s[i].awaited, j) || s[i].acked[j] > LENGTH(s[i].log))
#define IS_COMMITTED(i) (s[i].leads && HAS_ALL(i, 0) && HAS_ALL(i, 1) && HAS_ALL(i, 2))
#define GRANTS(i, j) (!HAS(s[i].awaited, j) || HAS(s[j].promised, i))
#define MAY_SWAP(i) (s[i].leads && HAS(current, i))
#define IS_STREAMING(i, j) (s[i].leads && HAS(s[i].attached, j) && s[j].follows == i)

inline step_down(i) {
  s[i].leads = false; s[i].is_open = false; s[i].awaited = 0; s[i].attached = 0; s[i].follows = NOBODY;
  s[i].acked[0] = 0; s[i].acked[1] = 0; s[i].acked[2] = 0
}

inline fence(i, new_term) {
  if
  :: s[i].term < new_term -> s[i].term = new_term; step_down(i)
  :: else
  fi
}

inline forget_election() {
  answered = 0; sound = 0; leases_are_over = false;
  reported[0] = 0; reported[1] = 0; reported[2] = 0
}

inline restart(i) {
  faults++; step_down(i); current = current & ~BIT(i);
  s[i].term = term;  /* it reads etcd first, which is what makes a fence durable */
  same_process = same_process && primary != i; unchanged = unchanged & ~BIT(i)
}

inline keep_if_behind(j, winner) {
  if
  :: HAS(sound, j) && reported[j] <= reported[winner] -> in_sync = in_sync | BIT(j)
  :: else
  fi
}

#ifdef NO_LEASE
#define HAS_LEASE(i) true
#else
#define HAS_LEASE(i) (GRANTS(i, 0) && GRANTS(i, 1) && GRANTS(i, 2))
#endif
#ifdef NO_SWAP
#define MAY_REMOVE(i) s[i].leads
#else
#define MAY_REMOVE(i) MAY_SWAP(i)
#endif
#ifdef NO_FENCE
#define FENCE(i) skip
#else
#define FENCE(i) fence(i, term)
#endif
#ifdef NO_DOUBT
#define IS_SOUND(i) true
#else
#define IS_SOUND(i) !s[i].may_lack_tail
#endif
#ifdef NO_WAIT
#define MAY_ADD(i, j) HAS(s[i].awaited, j)
#else
#define MAY_ADD(i, j) (HAS(s[i].awaited, j) && HAS_ALL(i, j))
#endif

active [N] proctype server() {
end:
  do
  /* Clients. */
  :: d_step { s[_pid].is_open && !HOLDS(s[_pid].log, 1) ->
       s[_pid].log = s[_pid].log | 1 << 2 * LENGTH(s[_pid].log) }
  :: d_step { s[_pid].is_open && !HOLDS(s[_pid].log, 2) && s[_pid].term > 1 ->
       s[_pid].log = s[_pid].log | 2 << 2 * LENGTH(s[_pid].log) }
  :: d_step { IS_COMMITTED(_pid) ->
       assert(IS_PREFIX(acknowledged, s[_pid].log) || IS_PREFIX(s[_pid].log, acknowledged));
       s[_pid].is_open = true;
       if
       :: LENGTH(s[_pid].log) > LENGTH(acknowledged) -> acknowledged = s[_pid].log
       :: else
       fi }
  :: d_step { s[_pid].is_open && HAS_LEASE(_pid) ->
       assert(IS_PREFIX(acknowledged, s[_pid].log)) }

  /* Faults: a kill, a kill that wipes the disk, and a power loss without --sync. */
  :: d_step { faults < FAULTS -> restart(_pid) }
  :: d_step { faults < FAULTS -> restart(_pid);
       s[_pid].log = 0; s[_pid].has_copy = false; named = named & ~BIT(_pid) }
  :: d_step { faults < FAULTS && s[_pid].log -> restart(_pid);
       s[_pid].log = CUT(s[_pid].log, LENGTH(s[_pid].log) - 1); s[_pid].may_lack_tail = true }
  :: d_step { s[_pid].promised -> s[_pid].promised = 0 }

  /* An election: open it, fence those that answer, outwait the lease, and name a primary. */
  :: d_step { term < TERMS && _pid == 0 ->
       term++; electing = true; current = 0; forget_election(); unchanged = 0 }
  :: d_step { electing && HAS(in_sync, _pid) && !HAS(answered, _pid) ->
       FENCE(_pid);
       answered = answered | BIT(_pid); unchanged = unchanged | BIT(_pid);
       if
       :: HAS(named, _pid) ->
          leases_are_over = leases_are_over || primary == _pid;
          if
          :: IS_SOUND(_pid) -> sound = sound | BIT(_pid); reported[_pid] = LENGTH(s[_pid].log)
          :: else
          fi
       :: else
       fi }
  :: d_step { HAS(sound, _pid) && !s[_pid].promised -> leases_are_over = true }
  :: d_step { electing && HAS(sound, _pid) && leases_are_over ->
       in_sync = 0; keep_if_behind(0, _pid); keep_if_behind(1, _pid); keep_if_behind(2, _pid);
       primary = _pid; electing = false; forget_election();
       same_process = HAS(unchanged, _pid); unchanged = 0 }
  :: d_step { !electing && primary == _pid && same_process && !s[_pid].leads ->
       s[_pid].term = term; step_down(_pid);
       s[_pid].leads = true; same_process = false;
       s[_pid].awaited = in_sync & ~BIT(_pid); current = current | BIT(_pid) }

#define BETWEEN(j) \
  /* Attach an in-sync backup, at its own position. */ \
  :: d_step { s[_pid].leads && HAS(s[_pid].awaited, j) && !HAS(s[_pid].attached, j) && \
              s[j].term <= s[_pid].term && HAS(named, j) && IS_SOUND(j) && \
              LENGTH(s[j].log) <= LENGTH(s[_pid].log) -> \
       fence(j, s[_pid].term); s[j].follows = _pid; \
       s[_pid].attached = s[_pid].attached | BIT(j) } \
  /* Ship an entry. Its answer may be lost; a later one renews the lease. */ \
  :: d_step { IS_STREAMING(_pid, j) && LENGTH(s[j].log) < LENGTH(s[_pid].log) -> \
       s[j].log = s[j].log | CUT(s[_pid].log, LENGTH(s[j].log) + 1) & 3 << 2 * LENGTH(s[j].log) } \
  :: d_step { IS_STREAMING(_pid, j) -> \
       s[_pid].acked[j] = LENGTH(s[j].log) + 1; s[j].promised = s[j].promised | BIT(_pid) } \
  /* Remove a backup, and only then go on without it. */ \
  :: d_step { MAY_REMOVE(_pid) && HAS(s[_pid].awaited, j) -> \
       in_sync = (HAS(current, _pid) -> in_sync & ~BIT(j) : in_sync); \
       s[_pid].awaited = s[_pid].awaited & ~BIT(j); \
       s[_pid].attached = s[_pid].attached & ~BIT(j); s[_pid].acked[j] = 0 } \
  /* Make a new copy, which may begin far behind. Wait for it, and only then add it. */ \
  :: d_step { copies < COPIES && s[_pid].leads && !HAS(s[_pid].awaited, j) && \
              s[j].term <= s[_pid].term -> \
       copies++; fence(j, s[_pid].term); s[j].follows = _pid; \
       s[j].log = 0; s[j].has_copy = true; s[j].may_lack_tail = false; named = named & ~BIT(j); \
       s[_pid].attached = s[_pid].attached | BIT(j); s[_pid].acked[j] = 0 } \
  :: d_step { s[_pid].leads && HAS(s[_pid].attached, j) && !HAS(s[_pid].awaited, j) -> \
       s[_pid].awaited = s[_pid].awaited | BIT(j) } \
  :: d_step { MAY_SWAP(_pid) && MAY_ADD(_pid, j) && !HAS(in_sync, j) -> \
       in_sync = in_sync | BIT(j); named = (s[j].has_copy -> named | BIT(j) : named) }

  BETWEEN((_pid + 1) % N)
  BETWEEN((_pid + 2) % N)
  od
}

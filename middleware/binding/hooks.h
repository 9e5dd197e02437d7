/* Every method that C calls on a request. _core.pyi has their Python types.
 * A row is the hook, its method, and its arguments as a format of Py_BuildValue. */
#pragma once

#define HOOKS(ROW)                                                                                       \
    /* Any request. requests/request.py has the defaults. */                                             \
    ROW(BEGIN, "_begin", "")                    /* start a round */                                      \
    ROW(POLL, "_poll", "")                      /* -> whether it is over */                              \
    ROW(FINISH, "_finish", "")                  /* the work left for its own wait or test */             \
    ROW(REPORT, "_report", "O")                 /* (status or None) */                                   \
    ROW(REPORT_NOTHING, "_report_nothing", "O") /* (status) of a wait that found it inactive */          \
    ROW(CONSUMED, "_consumed", "O")             /* (status); may be None instead of a method */          \
    ROW(RELEASE, "_release", "")                /* it has become null */                                 \
    ROW(OUTLASTS_ERROR, "_outlasts_error", "")  /* -> whether the round goes on after its error */       \
    ROW(REFUSE, "_refuse", "(s)")               /* (action) raises */                                    \
    ROW(ORIGINAL, "_original", "")              /* no method: the request that it is a second name of */ \
    ROW(START, "Start", "")                     /* by Startall, also on mpi4py's requests */             \
    /* Native */                                                                                         \
    ROW(JOIN_ROUND, "_join_round", "")   /* others may have started it by its handle */                  \
    ROW(REQUIRE_FIT, "_require_fit", "") /* its status counts too many bytes */                          \
    /* Exchange and Tally */                                                                             \
    ROW(EXPLAIN, "_explain", "(iO)") /* (peer or -1, cause or None) -> the error to raise */             \
    ROW(SPILL, "_spill", "(inO)")    /* (neighbour, bytes, pack) -> the tag it was sent by */            \
    ROW(FETCH, "_fetch", "(iKL)")    /* (neighbour, bytes, tag) -> the message's receive */              \
    /* Work, which is no request */                                                                      \
    ROW(RUN, "run", "")                        /* the blocking call, where C cannot make it alone */     \
    ROW(START_ANEW, "_start_anew", "O")        /* (async id) likewise */                                 \
    ROW(INTERRUPTED, "_interrupted", "(OO)")   /* (exchange, error) ended a blocking call */             \
    ROW(ANNOUNCE_START, "_announce_start", "") /* only while `engine.announces_starts` */                \
    /* Subscriptable, which is none either */                                                            \
    ROW(NARROWED, "_narrowed", "O") /* (subscript) -> the selection and its code */                      \
    /* Runner, likewise */                                                                               \
    ROW(RUN_AT, "_run_at", "(OIOOO)") /* (addresses, number, owner, exchange, error) -> number */        \
    ROW(RUN_TIMED, "run_at", "(OIO)") /* (addresses, number, owner): a profile times it */               \
    ROW(SPELL_OUT, "_spell_out", "O") /* (error) -> its text */                                          \
    /* Psend and Precv */                                                                                \
    ROW(CHECK_PEER, "_check_peer", "")         /* the round stands still: raise if it is doomed */       \
    ROW(FLUSH, "_flush", "")                   /* send the partitions that are held back */              \
    ROW(WATCH, "_watch", "")                   /* some are held back now */                              \
    ROW(REFUSE_READY, "_refuse_ready", "O")    /* (partition) raises */                                  \
    ROW(UNPACK, "_unpack", "(nn)")             /* (first, stop) have arrived */                          \
    ROW(LEAVE_MESSAGES, "_leave_messages", "") /* the rounds go through a lane from now on */

#define HOOK_NUMBER(hook, method, arguments) HOOK_##hook,
typedef enum { HOOKS(HOOK_NUMBER) HOOK_COUNT } Hook;

// While a build's step runs one thread, gVisor and that thread wait for each other by spinning.
//
// They take turns at every system call, and waking a sleeping processor costs more than most calls do. gVisor spins
// too, but only for 40 µs and while its own measurements favour it, which an installer's uneven calls seldom do.

package systrap

import (
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/sentry/platform/systrap/sysmsg"
)

const (
	stubSpinNS     = 50_000    // the thread spins for twice this
	answerSpinNS   = 200_000   // gVisor waits so long for the thread to start
	turnSpinNS     = 300_000   // and so long for its next call
	fairDelayNS    = 30_000    // what a turn would lose by sleeping
	mostDebtNS     = 3_000_000 // once turns have lost this much more, the host has no processor to spare
	restFromSpinNS = 100_000_000
)

// SpinsAlone is set before the platform starts.
var SpinsAlone bool

var (
	ticksPerMS          int64
	spinDebt, restUntil atomic.Int64
)

func ticks(ns int64) int64 { return ns * ticksPerMS / 1_000_000 }

func prepareSpinning(frequency uint64) {
	if SpinsAlone = SpinsAlone && !neverEnableFastPath; SpinsAlone {
		ticksPerMS = int64(frequency / 1000)
		deepSleepTimeout = uint64(ticks(stubSpinNS))
	}
}

func isAlone() bool { return fastpath.nrMaxAwakeStubThreads.Load() <= 1 }

func (sc *sharedContext) maySpin() bool {
	return SpinsAlone && isAlone() && sc.startWaitingTS > restUntil.Load()
}

// spin says whether it gave up.
func (sc *sharedContext) spin() bool {
	forAnswer, forTurn := ticks(answerSpinNS), ticks(turnSpinNS)
	for sc.state() == sysmsg.ContextStateNone {
		waited, answered := cputicks()-sc.startWaitingTS, sc.isAcked()
		if waited > forTurn || (waited > forAnswer && !answered) || !isAlone() {
			sc.disableSentryFastPath()
			return true
		}
		if !answered && !sc.kicked && waited > int64(handshakeTimeout) {
			sc.kicked = sc.subprocess.kickSysmsgThread()
		}
		spinloop()
	}
	return false
}

// judgeTurn stops the spinning for a while if either side keeps finding the other off its processor.
// The step can write both times, and so decides no more than how it spends its own share of the processors.
func (sc *sharedContext) judgeTurn() {
	delay := int64(min(sc.getAckedTimeDiff()+sc.getStateChangedTimeDiff(), cpuTicks(ticks(turnSpinNS))))
	debt := max(0, spinDebt.Load()+delay-ticks(fairDelayNS))
	if debt > ticks(mostDebtNS) {
		restUntil.Store(cputicks() + ticks(restFromSpinNS))
		debt = 0
	}
	spinDebt.Store(debt)
}

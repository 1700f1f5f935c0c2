// What differs when gVisor runs a build's step. Only builder/steps.go sets these annotations.

package sentrycmd

import (
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/sentry/fsimpl/gofer"
	"gvisor.dev/gvisor/pkg/sentry/platform/systrap"
	filters "gvisor.dev/gvisor/runsc/boot/filter/config"
)

func (b *Boot) prepareStep(spec *specs.Spec) {
	if spec.Annotations["stockade.step"] != "true" {
		return
	}
	gofer.InStep, filters.MakesPipes = true, true
	systrap.SpinsAlone = spec.Annotations["stockade.spin"] == "true"
	// A copy, since the step may close or redirect its own.
	gofer.Warnings, _ = unix.FcntlInt(uintptr(b.stdioFDs.GetArray()[2]), unix.F_DUPFD_CLOEXEC, 0)
	held := append(directfsSandboxCaps, "CAP_SETFCAP")
	DirectfsSandboxLinuxCaps = &specs.LinuxCapabilities{Bounding: held, Effective: held, Permitted: held}
}

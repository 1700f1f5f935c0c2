// Set-up adds this file to gVisor's sockets. It makes Docker's resolver, at 127.0.0.11, another name for the gateway's.

package netstack

import (
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/tcpip"
)

type flag = atomic.Bool

var (
	dockersResolver = tcpip.AddrFrom4([4]byte{127, 0, 0, 11})
	cellsGateway    = tcpip.AddrFrom4([4]byte{169, 254, 77, 1})
)

func (s *sock) toResolver(addr tcpip.FullAddress) tcpip.FullAddress {
	if addr.Addr == dockersResolver && addr.Port == 53 {
		s.asksDockersResolver.Store(true)
		addr.Addr = cellsGateway
	}
	return addr
}

// A client drops an answer that does not come from the address that it asked.
func (s *sock) fromResolver(addr tcpip.FullAddress) tcpip.FullAddress {
	if addr.Addr == cellsGateway && addr.Port == 53 && s.asksDockersResolver.Load() {
		addr.Addr = dockersResolver
	}
	return addr
}

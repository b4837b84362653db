//! Socket options that only affect speed, so a system that refuses one is no error.

use std::net::TcpStream;

/// Lets a loopback connection send as fast as it can. BBR, the default on many hosts, paces even there.
pub(super) fn stop_pacing(socket: &TcpStream) {
    #[cfg(target_os = "linux")]
    if socket.peer_addr().is_ok_and(|peer| peer.ip().is_loopback()) {
        let _ = socket2::SockRef::from(socket).set_tcp_congestion(b"reno");
    }
}

/// Returns whether both ends of a connection have one address.
pub(super) fn is_on_this_host(socket: &TcpStream) -> bool {
    matches!((socket.local_addr(), socket.peer_addr()), (Ok(own), Ok(peer)) if own.ip() == peer.ip())
}

/// Limits the unsent bytes that the system holds, since an urgent message cannot overtake those.
pub(super) fn keep_send_queue_short(socket: &TcpStream) {
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(socket).set_tcp_notsent_lowat(512 << 10);
}

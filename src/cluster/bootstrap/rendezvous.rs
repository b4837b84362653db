//! The rendezvous that replaces a hostfile: all processes dial process 0, which then tells each where the others listen.

use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use bincode::Options;

use super::connector::{Connections, Connector, PeerConnections, cannot_listen};
use super::hostfile::split_address;
use crate::{Error, Result};

/// Process 0 knows who is missing, so its reply is worth waiting for a little past our own deadline.
const REPLY_GRACE: Duration = Duration::from_secs(1);

/// Returns the host, the port, and the IP address if the host is a literal one.
fn host_of(address: &str) -> (&str, u16, Option<IpAddr>) {
    let (host, port) = split_address(address).expect("the address was checked");
    let literal = if host == "localhost" { "127.0.0.1" } else { host.trim_matches(['[', ']']) };
    (host, port, literal.parse().ok())
}

/// A name may stand for another address here than elsewhere, as a host's own does on Debian. So
/// only a literal address narrows where a process listens.
pub(super) fn listen(process: usize, address: &str) -> Result<TcpListener> {
    let (_, port, literal) = host_of(address);
    let port = if process == 0 { port } else { 0 };
    let bound = match literal.filter(|ip| process == 0 || ip.is_loopback()) {
        Some(ip) => TcpListener::bind((ip, port)),
        None => TcpListener::bind(("::", port)).or_else(|_| TcpListener::bind(("0.0.0.0", port))),
    };
    bound.map_err(|cause| cannot_listen(process, address, cause))
}

/// Returns the connections made so far, and all addresses.
///
/// Process 0 is then connected to all processes, and the others only to process 0.
pub(super) fn exchange_addresses(
    connector: &Connector,
    address: &String,
) -> Result<(PeerConnections, Vec<String>)> {
    if connector.own.process == 0 {
        send_addresses(connector, address)
    } else {
        receive_addresses(connector, address)
    }
}

fn coding() -> impl Options {
    bincode::options().with_limit(1 << 20)
}

fn send_addresses(connector: &Connector, address: &str) -> Result<(PeerConnections, Vec<String>)> {
    let connections: PeerConnections = [None].into_iter().chain(connector.accept()?).collect();
    let others = connections.iter().flatten().map(|peer| address_of(peer, address));
    let reply: Result<Vec<_>> = connector
        .check_all_joined(&connections, |_| None)
        .and_then(|()| [Ok(address.to_owned())].into_iter().chain(others).collect());
    if let Ok(bytes) = coding().serialize(&reply) {
        for peer in connections.iter().flatten() {
            // A peer that has gone is reported as soon as the connections are watched.
            let _ = (&*peer.control).write_all(&bytes);
        }
    }
    Ok((connections, reply?))
}

fn receive_addresses(connector: &Connector, address: &String) -> Result<(PeerConnections, Vec<String>)> {
    let connections = vec![connector.dial(0, address)?];
    connector.check_all_joined(&connections, |_| Some(address))?;
    let control = &connections[0].as_ref().expect("it has joined").control;
    control.set_read_timeout(Some(connector.time_left() + REPLY_GRACE))?;
    let reply: Result<Vec<String>> = coding().deserialize_from(&**control).map_err(|_| {
        Error::cluster(format!("process 0 ({address:?}) ended or gave up before all had joined; see its output, or raise --timeout"))
    })?;
    let addresses = reply?;
    if addresses.len() != connector.own.processes {
        return Err(Error::cluster("process 0 sent a damaged list of addresses"));
    }
    Ok((connections, addresses))
}

/// A peer that came over loopback shares process 0's host, and others reach it by that name.
fn address_of(peer: &Connections, rendezvous: &str) -> Result<String> {
    Ok(match peer.control.peer_addr()?.ip().to_canonical() {
        ip if ip.is_loopback() => format!("{}:{}", host_of(rendezvous).0, peer.port),
        ip => SocketAddr::new(ip, peer.port).to_string(),
    })
}

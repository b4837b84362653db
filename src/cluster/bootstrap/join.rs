//! Connects every pair of processes, within a deadline.

use std::net::{TcpListener, ToSocketAddrs};

use epochflow_core::open_files;

use super::arguments::Cluster;
use super::connector::{Connector, PeerConnections, cannot_listen};
use super::handshake::CHANNELS;
use super::rendezvous;
use super::topology::{Peers, Topology};
use crate::error::print_warning;
use crate::{Error, Result};

/// Returns the connections to each process, and each process's address.
pub(in crate::cluster) fn join(
    cluster: &Cluster,
    topology: Topology,
    peers: Peers,
) -> Result<(PeerConnections, Vec<String>)> {
    let process = topology.process;
    match peers {
        Peers::None => Ok((vec![None], Vec::new())),
        Peers::Listed(addresses) => {
            let connector = start(cluster, topology, || listen(process, &addresses))?;
            Ok((connector.connect_rest(Vec::new(), &addresses)?, addresses))
        }
        Peers::Rendezvous(address) => {
            let connector = start(cluster, topology, || rendezvous::listen(process, &address))?;
            let (known, addresses) = rendezvous::exchange_addresses(&connector, &address)?;
            Ok((connector.connect_rest(known, &addresses)?, addresses))
        }
    }
}

fn start(
    cluster: &Cluster,
    topology: Topology,
    listen: impl FnOnce() -> Result<TcpListener>,
) -> Result<Connector<'_>> {
    open_files::make_room_for(topology.processes, CHANNELS as u64)?;
    let token = cluster.find_token()?;
    let listener = listen()?;
    let local = listener.local_addr()?;
    if token.0.is_empty() && !local.ip().is_loopback() && !cluster.quiet {
        print_warning(&format!(
            "process {} listens on {local} with no job token, so whoever can reach it can join; set EPOCHFLOW_TOKEN",
            topology.process
        ));
    }
    Connector::new(cluster, topology, token, listener)
}

fn listen(process: usize, addresses: &[String]) -> Result<TcpListener> {
    let address = &addresses[process];
    let listener = TcpListener::bind(address).map_err(|cause| cannot_listen(process, address, cause))?;
    let is_remote = |address: &&String| {
        address.to_socket_addrs().is_ok_and(|mut all| all.all(|one| !one.ip().is_loopback()))
    };
    if listener.local_addr()?.ip().is_loopback()
        && let Some(remote) = addresses[process + 1..].iter().find(is_remote)
    {
        return Err(Error::settings(format!(
            "{address:?} is a loopback address on its own host, which {remote:?} cannot reach; put this host's IP address in the hostfile"
        )));
    }
    Ok(listener)
}

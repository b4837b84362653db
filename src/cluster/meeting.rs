//! Joining with no hostfile: all dial process 0, which then tells each where the others listen.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use bincode::Options;

use super::hostfile::split_address;
use super::join::{Joining, Link, Links, cannot_listen};
use crate::{Error, Result};

/// Process 0 knows who is missing, so its word is worth waiting for a little past our own deadline.
const LATE_WORD: Duration = Duration::from_secs(1);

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

/// On process 0 all links, and on the others the one to it; and all addresses.
pub(super) fn meet(joining: &Joining, address: &String) -> Result<(Links, Vec<String>)> {
    let coding = bincode::options().with_limit(1 << 20);
    if joining.own.process == 0 {
        let links: Links = [None].into_iter().chain(joining.accept()?).collect();
        let others = links.iter().flatten().map(|link| address_of(link, address));
        let word: Result<Vec<_>> = joining
            .check_whole(&links, |_| None)
            .and_then(|()| [Ok(address.clone())].into_iter().chain(others).collect());
        for link in links.iter().flatten() {
            // One that has gone is named as soon as the links are watched.
            let _ =
                coding.serialize(&word).map(|bytes| std::io::Write::write_all(&mut &link.control, &bytes));
        }
        return Ok((links, word?));
    }
    let links = vec![joining.dial(0, address)?];
    joining.check_whole(&links, |_| Some(address))?;
    let mut control = &links[0].as_ref().expect("it has joined").control;
    control.set_read_timeout(Some(joining.time_left() + LATE_WORD))?;
    let word: Result<Vec<String>> = coding.deserialize_from(control.by_ref()).map_err(|_| {
        Error::cluster(format!("process 0 ({address:?}) ended or gave up before all had joined; see its output, or raise --timeout"))
    })?;
    let addresses = Some(word?).filter(|all| all.len() == joining.own.processes);
    Ok((links, addresses.ok_or_else(|| Error::cluster("process 0 sent a damaged list of addresses"))?))
}

/// A peer that came over loopback shares process 0's host, and others reach it by that name.
fn address_of(link: &Link, meeting: &str) -> Result<String> {
    Ok(match link.control.peer_addr()?.ip().to_canonical() {
        ip if ip.is_loopback() => format!("{}:{}", host_of(meeting).0, link.port),
        ip => SocketAddr::new(ip, link.port).to_string(),
    })
}

//! The handshake that opens a connection: each end proves that it has the job token, and says who it is.
//!
//! | from | bytes |
//! |---|---|
//! | the dialler, then the listener | [`MAGIC`] and a fresh nonce |
//! | the dialler | its [`Hello`], and an HMAC-SHA256 of its role, both nonces and that hello |
//! | the listener | the same, or zeros if the dialler's proof is wrong |
//!
//! With no token the key is empty. The listener says nothing of the job before the proof.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// The first bytes of a connection, which end with the handshake's version.
const MAGIC: [u8; 16] = *b"epochflow link 3";
/// The number of connections between two processes.
pub(super) const CHANNELS: usize = 3;
const OPENING_BYTES: usize = MAGIC.len() + 16;
const VERSION_BYTES: usize = 32;
const HELLO_BYTES: usize = 5 * 4 + VERSION_BYTES;
const SIGNED_BYTES: usize = HELLO_BYTES + 32;

/// The secret that all processes of a job have.
#[derive(Clone)]
pub(super) struct Token(pub(super) Vec<u8>);

/// What each end says about itself.
#[derive(Clone)]
pub(super) struct Hello {
    pub(super) process: usize,
    pub(super) processes: usize,
    pub(super) workers: usize,
    /// Which of the pair's connections it is.
    pub(super) channel: usize,
    /// The port that the sender listens on.
    pub(super) port: u16,
    pub(super) version: String,
}

/// The dialler's opening and the listener's.
type Openings = [[u8; OPENING_BYTES]; 2];

impl Hello {
    fn sign(&self, token: &Token, role: &str, openings: &Openings) -> Vec<u8> {
        let words = [self.process, self.processes, self.workers, self.channel, self.port.into()];
        let mut bytes: Vec<_> = words
            .into_iter()
            .flat_map(|word| (word as u32).to_le_bytes())
            .chain(self.version.bytes())
            .collect();
        bytes.resize(HELLO_BYTES, b' ');
        bytes.extend(token.mac(role, openings, &bytes).finalize().into_bytes());
        bytes
    }

    fn verify(signed: &[u8; SIGNED_BYTES], token: &Token, role: &str, openings: &Openings) -> Option<Self> {
        let (bytes, proof) = signed.split_at(HELLO_BYTES);
        token.mac(role, openings, bytes).verify_slice(proof).ok()?;
        let (words, version) = bytes.split_at(HELLO_BYTES - VERSION_BYTES);
        let word = |at: usize| u32::from_le_bytes(words.as_chunks().0[at]) as usize;
        let version = String::from_utf8_lossy(version).trim_end().to_owned();
        let hello = Self {
            process: word(0),
            processes: word(1),
            workers: word(2),
            channel: word(3),
            port: word(4) as u16,
            version,
        };
        (hello.channel < CHANNELS && hello.process < hello.processes).then_some(hello)
    }
}

impl Token {
    fn mac(&self, role: &str, openings: &Openings, hello: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        [role.as_bytes(), openings.as_flattened(), hello].into_iter().fold(mac, Mac::chain_update)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("..")
    }
}

fn opening() -> io::Result<[u8; OPENING_BYTES]> {
    let mut bytes = [0; OPENING_BYTES];
    bytes[..MAGIC.len()].copy_from_slice(&MAGIC);
    getrandom::fill(&mut bytes[MAGIC.len()..])?;
    Ok(bytes)
}

/// Runs the dialler's side on a socket with a read timeout. Returns `None` if the two have different tokens.
pub(super) fn initiate(mut socket: &TcpStream, token: &Token, own: &Hello) -> io::Result<Option<Hello>> {
    let mut openings = [opening()?; 2];
    socket.write_all(&openings[0])?;
    socket.read_exact(&mut openings[1])?;
    // Dialling a closed port on loopback can reach the dialling socket itself.
    if !openings[1].starts_with(&MAGIC) || openings[0] == openings[1] {
        return Err(io::ErrorKind::InvalidData.into());
    }
    socket.write_all(&own.sign(token, "dials", &openings))?;
    let mut answer = [0; SIGNED_BYTES];
    socket.read_exact(&mut answer)?;
    Ok(Hello::verify(&answer, token, "hears", &openings))
}

/// The listener's side of a handshake, which never blocks.
pub(super) struct Incoming {
    pub(super) socket: TcpStream,
    openings: Option<Openings>,
}

pub(super) enum Progress {
    Pending,
    Peer(Hello),
    WrongToken,
}

impl Incoming {
    pub(super) fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        Ok(Self { socket, openings: None })
    }

    /// Handles what has arrived. `own` is our hello, but for its channel.
    ///
    /// An error means that the other end is no peer, or has gone.
    pub(super) fn advance(&mut self, token: &Token, own: &Hello) -> io::Result<Progress> {
        let Some(openings) = self.openings else {
            if let Some(theirs) = self.take::<OPENING_BYTES>()? {
                if !theirs.starts_with(&MAGIC) {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                let ours = opening()?;
                self.socket.write_all(&ours)?;
                self.openings = Some([theirs, ours]);
            }
            return Ok(Progress::Pending);
        };
        let Some(signed) = self.take()? else { return Ok(Progress::Pending) };
        let Some(hello) = Hello::verify(&signed, token, "dials", &openings) else {
            return self.socket.write_all(&[0; SIGNED_BYTES]).map(|()| Progress::WrongToken);
        };
        self.socket
            .write_all(&Hello { channel: hello.channel, ..own.clone() }.sign(token, "hears", &openings))?;
        Ok(Progress::Peer(hello))
    }

    /// Reads `LEN` bytes, or returns `None` until all of them have come.
    fn take<const LEN: usize>(&mut self) -> io::Result<Option<[u8; LEN]>> {
        let mut bytes = [0; LEN];
        match self.socket.peek(&mut bytes) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) if len == LEN => self.socket.read_exact(&mut bytes).map(|()| Some(bytes)),
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(cause),
            _ => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener};

    use epochflow_core::fuzz::fuzz;

    use super::*;

    fn hello() -> Hello {
        Hello { process: 1, processes: 2, workers: 3, channel: 2, port: 4, version: "5".to_owned() }
    }

    /// With no token anyone can sign, so the fields must be checked too.
    #[test]
    fn fuzz_signed_hellos() {
        let token = Token(Vec::new());
        let openings = [[7; OPENING_BYTES]; 2];
        fuzz("a hello", &hello().sign(&token, "dials", &openings)[..HELLO_BYTES], |bytes| {
            let proof = token.mac("dials", &openings, bytes).finalize().into_bytes();
            let Ok(signed) = [bytes, &proof].concat().try_into() else { return false };
            let hello = Hello::verify(&signed, &token, "dials", &openings);
            hello
                .inspect(|hello| assert!(hello.channel < CHANNELS && hello.process < hello.processes))
                .is_some()
        });
    }

    #[test]
    fn fuzz_replayed_handshakes() {
        let token = Token(b"secret".to_vec());
        let openings = [opening().unwrap(), opening().unwrap()];
        let recorded = [&openings[0][..], &hello().sign(&token, "dials", &openings)].concat();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        fuzz("a handshake", &recorded, |bytes| {
            let mut stranger = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            // A reset leaves no port waiting.
            socket2::SockRef::from(&stranger).set_linger(Some(Default::default())).unwrap();
            stranger.write_all(bytes).and_then(|()| stranger.shutdown(Shutdown::Write)).unwrap();
            let mut incoming = Incoming::new(listener.accept().unwrap().0).unwrap();
            (0..100).any(|_| match incoming.advance(&token, &hello()) {
                Ok(Progress::Peer(_)) => panic!("a stranger has joined"),
                progress => matches!(progress, Ok(Progress::WrongToken)),
            })
        });
    }
}

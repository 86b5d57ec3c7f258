//! The sandbox's resolver, which is all the UDP that it has.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use flashpan_protocol::network::IPV4;
use flashpan_types::policy::plain_name;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;
use tokio::task::JoinSet;

use super::judge::Judge;

/// Each may hold one of the host's threads.
const MAX_LOOKUPS: usize = 8;
const MAX_PACKET: usize = 1500;
const TTL: u32 = 3600;

/// The most that are looked at, since a program's own loopback traffic is among them.
const MAX_OVERHEARD: usize = 100_000;
const HEAD_BYTES: usize = 64;

pub async fn serve(socket: UdpSocket, judge: Arc<Judge>) {
    let (socket, mut lookups, mut buffer) = (Arc::new(socket), JoinSet::new(), [0; MAX_PACKET]);
    while let Ok((length, asker)) = socket.recv_from(&mut buffer).await {
        let (socket, judge, query) = (Arc::clone(&socket), Arc::clone(&judge), buffer[..length].to_vec());
        lookups.spawn(async move {
            if let Some(answer) = answer(&query, &judge).await {
                // The asker asks again.
                let _ = socket.send_to(&answer, asker).await;
            }
        });
        if lookups.len() >= MAX_LOOKUPS {
            lookups.join_next().await;
        }
    }
}

/// Only addresses are answered, and from IPv4 aliases alone, so no query is ever passed on as it came.
pub(super) async fn answer(query: &[u8], judge: &Judge) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let [question] = &query.questions[..] else { return None };
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());

    let asked = question.qname.to_string();
    let exists = match plain_name(&asked) {
        None => {
            judge.deny("dns", &asked.escape_default().to_string(), "not_allowed", "it is no host name");
            false
        }
        Some(name) if judge.check_name("dns", &name, None).is_err() => false,
        Some(_) if question.qtype != QTYPE::TYPE(TYPE::A) => true,
        Some(name) => {
            let alias = judge.look_up(&name).await.unwrap_or_default();
            reply.answers.extend(alias.map(|alias| {
                ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL, RData::A(alias.into()))
            }));
            alias.is_some()
        }
    };
    *reply.rcode_mut() = if exists { RCODE::NoError } else { RCODE::NameError };
    reply.build_bytes_vec_compressed().ok()
}

/// Other datagrams go nowhere by themselves. This only says so in the result.
pub async fn overhear(socket: Arc<UdpSocket>, judge: Arc<Judge>) {
    let mut head = [0; HEAD_BYTES];
    for _ in 0..MAX_OVERHEARD {
        let Ok(length) = socket.recv(&mut head).await else { return };
        report(&head[..length], &judge);
    }
}

/// Those that a program sent as it ended. The kernel is asked, since the runtime may not know of them yet.
pub fn overhear_the_rest(socket: &UdpSocket, judge: &Judge) {
    let mut head = [0; HEAD_BYTES];
    for _ in 0..MAX_OVERHEARD {
        let Ok(length) = rustix::io::read(socket, &mut head) else { return };
        report(&head[..length], judge);
    }
}

fn report(packet: &[u8], judge: &Judge) {
    let is_local = |to: &SocketAddr| to.ip().is_loopback() || [IPV4.guest, IPV4.gateway].contains(&to.ip());
    if let Some(to) = destination(packet).filter(|to| !is_local(to)) {
        let cure = "only TCP leaves a sandbox; for DNS, use its own resolver";
        judge.deny("udp", &to.to_string(), "not_allowed", cure);
    }
}

pub(super) fn destination(packet: &[u8]) -> Option<SocketAddr> {
    let address = Ipv4Addr::from(*packet.get(16..)?.first_chunk::<4>()?);
    let port = packet.get(usize::from(packet[0] & 15) * 4 + 2..)?.first_chunk()?;
    Some(SocketAddr::new(IpAddr::V4(address), u16::from_be_bytes(*port)))
}

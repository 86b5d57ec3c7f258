//! The sandbox's resolver, which is all the UDP that it has.

use std::sync::Arc;

use flashpan_types::policy::normalize_host_name;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;
use tokio::task::JoinSet;

use crate::filter::EgressFilter;

/// This many lookups run at once. Each may hold one of the host's threads.
const MAX_LOOKUPS: usize = 8;
const MAX_PACKET: usize = 1500;
const TTL_SECONDS: u32 = 3600;

/// Answers the sandbox's DNS queries until the task is dropped.
pub async fn serve(socket: UdpSocket, filter: Arc<EgressFilter>) {
    let socket = Arc::new(socket);
    let mut lookups = JoinSet::new();
    let mut buffer = [0; MAX_PACKET];
    while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
        let socket = Arc::clone(&socket);
        let filter = Arc::clone(&filter);
        let query = buffer[..length].to_vec();
        lookups.spawn(async move {
            if let Some(answer) = answer(&query, &filter).await {
                // If the answer is lost, the client asks again.
                let _ = socket.send_to(&answer, client).await;
            }
        });
        if lookups.len() >= MAX_LOOKUPS {
            lookups.join_next().await;
        }
    }
}

/// Returns the reply to a query, or `None` if the query is malformed.
///
/// Only addresses are answered, and with IPv4 aliases alone, so no query is ever passed on as it came.
pub async fn answer(query: &[u8], filter: &EgressFilter) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let [question] = &query.questions[..] else { return None };
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());

    let asked = question.qname.to_string();
    let exists = match normalize_host_name(&asked) {
        None => {
            filter.deny("dns", &asked.escape_default().to_string(), "not_allowed", "it is no host name");
            false
        }
        Some(name) if filter.check_name("dns", &name, None).is_err() => false,
        Some(_) if question.qtype != QTYPE::TYPE(TYPE::A) => true,
        Some(name) => {
            let alias = filter.look_up(&name).await.unwrap_or_default();
            if let Some(alias) = alias {
                let data = RData::A(alias.into());
                reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data));
            }
            alias.is_some()
        }
    };
    *reply.rcode_mut() = if exists { RCODE::NoError } else { RCODE::NameError };
    reply.build_bytes_vec_compressed().ok()
}

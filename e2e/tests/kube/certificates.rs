//! A certificate of the user's own through its life, and load balancers.

use anyhow::{Result, ensure};
use evenkeel_e2e::{Authority, Certified, Client, Kube, eventually};
use evenkeel_protocol::client::{ClientConfig, Connection};
use evenkeel_protocol::tls::ClientTls;
use kafka_protocol::messages::MetadataRequest;
use serde_json::json;
use tokio::net::TcpStream;

use crate::demo::{CLUSTER, Demo, items, resource, text, wait_for_reason};
use crate::secrets::write_secret;

const BROKERS: usize = 2;

#[tokio::test]
async fn a_users_certificate_and_its_ca_are_replaced_with_no_restart() -> Result<()> {
    let demo = Demo { kube: Kube::new("certificates").await? };
    let kube = &demo.kube;
    kube.install_operator(&[]).await?;
    let authority = Authority::new()?;
    publish(kube, &authority, "elsewhere.example").await?;
    let spec = json!({"brokers": BROKERS, "auth": "None", "tls": {"enabled": true, "secretName": "demo-tls"}});
    kube.apply(&resource("KafkaCluster", "demo", spec)).await?;
    let message = demo.wait_until_stalled("InvalidConfig").await?;
    ensure!(message.contains(&format!("does not cover demo-0.{}", domain(kube))), "{message}");
    ensure!(demo.uids("pods").await?.is_empty(), "brokers started without their certificate");

    let pattern = format!("*.{}", domain(kube));
    let first = publish(kube, &authority, &pattern).await?;
    demo.wait_until_ready().await?;
    let pods = demo.uids("pods").await?;
    let client = wait_until_presented(kube, &first).await?;
    client.create_topic("orders", 1, 2, &[("min.insync.replicas", "2")]).await?;

    let renewed = publish(kube, &authority, &pattern).await?;
    wait_until_presented(kube, &renewed).await?.produce("orders", 0, &["renewed"]).await?;

    write_secret(
        kube,
        "demo-tls",
        json!({"tls.key": first.key, "tls.crt": renewed.certificate, "ca.crt": authority.pem()}),
    )
    .await?;
    ensure!(demo.wait_until_stalled("InvalidConfig").await?.contains("key doesn't belong"));
    wait_until_presented(kube, &renewed).await?;
    // With no pod left, the last good certificate still brings them back.
    kube.kubectl(&["delete", "pods", "--selector=evenkeel.dev/cluster=demo"]).await?;
    for name in pods.keys() {
        demo.wait_for_new_pod(name, &pods).await?;
    }
    let pods = demo.uids("pods").await?;
    wait_until_presented(kube, &renewed).await?;

    let of_another_ca = publish(kube, &Authority::new()?, &pattern).await?;
    wait_for_reason(kube, CLUSTER, "ChangingCa").await?;
    demo.wait_until_ready().await?;
    wait_until_presented(kube, &of_another_ca).await?.produce("orders", 0, &["new CA"]).await?;
    ensure!(demo.restarted_since(&pods).await?.is_empty());

    tls_goes_off_and_load_balancers_lead_in(&demo).await?;
    demo.edit(json!({"expose": null})).await?;
    let are_gone = |list: &serde_json::Value| !list.to_string().contains("-external");
    kube.wait_for("services", "the load balancers are gone", are_gone).await.map(drop)
}

fn domain(kube: &Kube) -> String {
    format!("demo-brokers.{}.svc.cluster.local", kube.namespace())
}

/// As cert-manager does.
async fn publish(kube: &Kube, authority: &Authority, host: &str) -> Result<Certified> {
    let issued = authority.issue(host)?;
    let keys =
        json!({"tls.crt": issued.certificate, "tls.key": issued.key, "ca.crt": authority.pem()});
    write_secret(kube, "demo-tls", keys).await?;
    Ok(issued)
}

/// Returns a client that trusts this one certificate, once every broker presents it.
async fn wait_until_presented(kube: &Kube, issued: &Certified) -> Result<Client> {
    let tls = Some(ClientTls::from_ca_pem(issued.certificate.as_bytes())?);
    let client = Client::new(&format!("demo-0.{}:9092", domain(kube)))
        .with_config(ClientConfig { tls, ..ClientConfig::default() });
    for id in 0..BROKERS as i32 {
        eventually("the broker presents it", async || client.connect_to(id).await).await?;
    }
    Ok(client)
}

/// The test is the cloud here: it gives each Service a node's address, and kube-proxy does the rest.
async fn tls_goes_off_and_load_balancers_lead_in(demo: &Demo) -> Result<()> {
    let kube = &demo.kube;
    let expose = json!({"type": "LoadBalancer", "annotations": {"example.com/scheme": "internal"}});
    demo.edit(json!({"expose": expose})).await?;
    ensure!(wait_for_reason(kube, CLUSTER, "Exposing").await?.contains("has no address yet"));
    demo.edit(json!({"tls": {"enabled": false}})).await?;

    let nodes = kube.get("nodes").await?;
    let hosts: Vec<_> = items(&nodes["items"])
        .iter()
        .map(|n| text(&n["status"]["addresses"][0]["address"]))
        .collect();
    for (name, host) in ["demo-0", "demo-1", "demo"].iter().zip(&hosts) {
        let service = format!("service/{name}-external");
        let annotations = kube.get(&service).await?["metadata"]["annotations"].take();
        ensure!(annotations["example.com/scheme"] == "internal", "{annotations}");
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": host}]}}}).to_string();
        kube.kubectl(&["patch", &service, "--subresource=status", "--type=merge", "-p", &status])
            .await?;
    }
    demo.wait_until_ready().await?;
    let status = kube.get(CLUSTER).await?["status"].take();
    ensure!(status["caCertificate"].is_null(), "{status}");
    let client = Client::new(text(&status["externalBootstrapServers"]));
    let listed = eventually("the load balancer answers", async || client.brokers().await).await?;
    ensure!(
        listed == [0, 1].map(|id| (id as i32, format!("{}:9092", hosts[id]))).into(),
        "{listed:?}"
    );
    ensure!(client.read_all("orders", 0).await?.len() == 2);
    Ok(())
}

#[tokio::test]
async fn brokers_get_public_names_and_give_up_the_names_that_a_new_certificate_lacks() -> Result<()>
{
    let demo = Demo { kube: Kube::new("names").await? };
    let kube = &demo.kube;
    kube.install_operator(&[]).await?;
    let public = Authority::new()?;
    let Certified { certificate, key } = public.issue("*.kafka.example")?;
    write_secret(kube, "public", json!({"tls.crt": certificate, "tls.key": key})).await?;
    let expose = json!({
        "type": "LoadBalancer", "loadBalancerClass": "example.com/misspelt", "tlsSecretName": "public",
        "brokerHost": "b{id}.kafka.example", "bootstrapHost": "all.kafka.example",
        "brokerAnnotations": {"example.com/name": "b{id}"}, "bootstrapAnnotations": {"example.com/name": "all"},
    });
    let spec = json!({"brokers": 1, "auth": "None", "tls": {"enabled": true}, "expose": expose});
    kube.apply(&resource("KafkaCluster", "demo", spec)).await?;
    wait_for_reason(kube, CLUSTER, "Exposing").await?;
    demo.edit(json!({"expose": {"loadBalancerClass": "example.com/lb"}})).await?;
    for (service, name) in [("service/demo-0-external", "b0"), ("service/demo-external", "all")] {
        let has_class =
            |it: &serde_json::Value| it["spec"]["loadBalancerClass"] == "example.com/lb";
        let found = kube.wait_for(service, "it has the class", has_class).await?;
        ensure!(found["metadata"]["annotations"]["example.com/name"] == name, "{found}");
        let status = json!({"status": {"loadBalancer": {"ingress": [{"hostname": "lb.example"}]}}})
            .to_string();
        kube.kubectl(&["patch", service, "--subresource=status", "--type=merge", "-p", &status])
            .await?;
    }
    demo.wait_until_ready().await?;
    let status = kube.get(CLUSTER).await?["status"].take();
    ensure!(status["externalBootstrapServers"] == "all.kafka.example:9092", "{status}");

    let told = async |port, name: &str, tls| {
        let pod = kube.get("pod/demo-0").await?;
        let socket = TcpStream::connect((text(&pod["status"]["podIP"]), port)).await?;
        let config = ClientConfig { tls: Some(tls), ..ClientConfig::default() };
        let mut connection =
            Connection::connect_over(socket, &format!("{name}:9092"), &config).await?;
        let brokers = connection.send(&MetadataRequest::default()).await?.brokers;
        anyhow::Ok(brokers[0].host.to_string())
    };
    assert_eq!(told(9095, "all.kafka.example", public.client_tls()?).await?, "b0.kafka.example");
    let ours = ClientTls::from_ca_pem(text(&status["caCertificate"]).as_bytes())?;
    let stable = format!("demo-0-broker.{}.svc.cluster.local", kube.namespace());
    assert_eq!(told(9092, &stable, ours.clone()).await?, stable);

    publish(kube, &Authority::new()?, &format!("*.{}", domain(kube))).await?;
    demo.edit(json!({"tls": {"secretName": "demo-tls"}})).await?;
    wait_for_reason(kube, CLUSTER, "ChangingCa").await?;
    let pod = kube.get("pod/demo-0").await?["spec"].to_string();
    ensure!(pod.contains(&format!("--advertise=demo-0.{}", domain(kube))), "{pod}");
    Ok(())
}

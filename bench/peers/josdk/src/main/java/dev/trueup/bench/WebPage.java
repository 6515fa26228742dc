package dev.trueup.bench;

import io.fabric8.kubernetes.api.model.Condition;
import io.fabric8.kubernetes.api.model.Namespaced;
import io.fabric8.kubernetes.client.CustomResource;
import io.fabric8.kubernetes.model.annotation.Group;
import io.fabric8.kubernetes.model.annotation.Version;
import java.util.List;

/** A page of HTML, served by nginx. */
@Group("example.com")
@Version("v1")
public final class WebPage extends CustomResource<WebPage.Spec, WebPage.Status>
    implements Namespaced {
  /** What the page's author asks for. */
  public record Spec(String html, int replicas, String theme, boolean exposed) {}

  /** What the operator reports. */
  public record Status(int readyReplicas, long observedGeneration, List<Condition> conditions) {}
}

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.utils.Utils;

/** Says of each client.properties whether Java's client connects with it. */
final class Connects {
    static void run() {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        input.lines().forEach(file -> System.out.println(outcome(file)));
    }

    private static String outcome(String file) {
        try (var admin = Admin.create(Utils.loadProps(file))) {
            admin.describeCluster().nodes().get();
            return "connects";
        } catch (ExecutionException | InterruptedException | IOException | KafkaException failure) {
            Throwable cause = failure;
            while (cause.getCause() != null) {
                cause = cause.getCause();
            }
            return cause.toString().replace('\n', ' ');
        }
    }
}
